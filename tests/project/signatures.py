"""The block of signatures in docs/api.md, read from the source. `python -m tests.project.signatures` rewrites it."""

import ast
import inspect
import re
from pathlib import Path

import kvattn

PAGE = Path(__file__).parents[2] / "docs/api.md"
BLOCK = re.compile(r"(?<=```text\n).*?(?=\n```)", re.DOTALL)
NO_PUBLIC_CONSTRUCTOR = ("Plan", "PagedKVCache")


def wrapped(opening, parameters, closing):
    """Lines break only between parameters."""
    lines = [opening]
    for piece in [f"{each}, " for each in parameters[:-1]] + ["".join(parameters[-1:]) + closing]:
        if len(lines[-1] + piece) > 110:
            lines.append(" " * 8)
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def parameter(name, annotation, default):
    return f"{name}: {ast.unparse(annotation)}" + (f" = {ast.unparse(default)}" if default else "")


def parameters_of(function):
    given = function.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    places = zip(given.args, defaults, strict=True)
    listed = [parameter(x.arg, x.annotation, default) for x, default in places if x.arg not in ("self", "cls")]
    if given.vararg or given.kwonlyargs:
        listed.append(f"*{ast.unparse(given.vararg)}" if given.vararg else "*")
    listed += [parameter(x.arg, x.annotation, d) for x, d in zip(given.kwonlyargs, given.kw_defaults, strict=True)]
    return listed + ([f"**{ast.unparse(given.kwarg)}"] if given.kwarg else [])


def function_lines(function, indent=""):
    decorators, result = [ast.unparse(each) for each in function.decorator_list], ast.unparse(function.returns)
    if "property" in decorators:
        return [f"{indent}{function.name}: {result}"]
    kind = "classmethod " * ("classmethod" in decorators)
    return wrapped(f"{indent}{kind}{function.name}(", parameters_of(function), f") -> {result}")


def class_lines(node):
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}  # overloads come first
    fields = [each for each in node.body if isinstance(each, ast.AnnAssign)]
    if node.name in NO_PUBLIC_CONSTRUCTOR:
        lines = [f"class {node.name}"]
    elif "__init__" in methods:
        lines = wrapped(f"class {node.name}(", parameters_of(methods["__init__"]), ")")
    else:  # a dataclass's fields, or an exception's base
        listed = ["*" if x.target.id == "_" else parameter(x.target.id, x.annotation, x.value) for x in fields]
        lines = wrapped(f"class {node.name}(", listed or list(map(ast.unparse, node.bases)), ")")
    public = [method for name, method in methods.items() if not name.startswith("_")]
    return lines + [line for method in public for line in function_lines(method, "    ")]


def current():
    nodes = [ast.parse(inspect.getsource(getattr(kvattn, name))).body[0] for name in kvattn.__all__]
    entries = ("\n".join(class_lines(x) if isinstance(x, ast.ClassDef) else function_lines(x)) for x in nodes)
    return "\n\n".join(entries)


if __name__ == "__main__":
    PAGE.write_text(BLOCK.sub(lambda _: current(), PAGE.read_text(encoding="utf-8"), count=1), encoding="utf-8")
