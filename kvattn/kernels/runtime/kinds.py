"""What a kernel is compiled for: its arguments' kinds, which follow from their types and from nothing that changes
while serving.

- A tensor is a pointer, a float is float32, and an int is int32 unless it needs 64 bits.
- A named tuple with a true `aligned` field promises 16-byte alignment of its `data` and `Stride`s.
- Anything else (None, a bool, a frozen dataclass) is a compile-time constant.
"""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Annotated, Any, get_type_hints

import torch

Stride = Annotated[int, "in elements"]
Grid = tuple[int, int, int]
Matcher = Callable[[tuple[Any, ...]], bool]


class Descriptor:
    """Marks an argument class as a TMA descriptor. Descriptors with equal `kind`s share a kernel."""

    kind: Hashable
    base: torch.Tensor
    shape: list[int]
    encoded: tuple[Any, tuple[Any, ...]] = (None, ())  # what `driver.py` last encoded it for, and the result

    def typed(self) -> Any:
        """The same, as the class that Triton knows."""
        raise NotImplementedError


def divisors(arg: Any) -> dict[int, int]:
    """For the fields of a named tuple that its `aligned` speaks of, what divides each address or stride."""
    if not getattr(arg, "aligned", False):
        return {}
    hints = enumerate(get_type_hints(type(arg), include_extras=True).items())
    unit = 16 // arg.data.element_size()
    return {index: 16 if name == "data" else unit for index, (name, hint) in hints if name == "data" or hint == Stride}


def flatten(args: tuple[Any, ...]) -> list[Any]:
    """The arguments, then the fields of those that are tuples, and so on."""
    flat = list(args)
    for arg in flat:
        if isinstance(arg, tuple):
            flat += arg
    return flat


def classify(arg: Any) -> tuple[Hashable, str]:
    """All that a compilation reads from an argument, and the source of a test that another, `x`, is of that `kind`."""
    if type(arg) is int:
        kind, relation = ("i32", "<") if arg < 2**31 else ("i64", ">=")
        return kind, f"type({{x}}) is int and {{x}} {relation} 2**31"
    if type(arg) is float:
        return "fp32", "type({x}) is float"
    if isinstance(arg, tuple):
        return type(arg), "type({x}) is {kind}"
    if isinstance(arg, torch.Tensor):
        return arg.dtype, "isinstance({x}, Tensor) and {x}.dtype is {kind}"
    if isinstance(arg, Descriptor):
        return arg.kind, "isinstance({x}, Descriptor) and {x}.kind == {kind}"
    return arg, "{x} is {kind} or type({x}) is type({kind}) and {x} == {kind}"


def matcher(args: tuple[Any, ...]) -> Matcher:
    """A test of whether other arguments are of the same kinds as these.

    A launch has some fifty fields, and a loop over them would be most of a call's host time. So the test is written
    out, a line for each: `x_3_1` is the second field of the fourth argument, and `kx_3_1` the kind that it must have.
    An argument that cannot change and holds no memory, such as a kernel's settings, passes at once if it passed last.
    """
    scope: dict[str, Any] = {"Tensor": torch.Tensor, "Descriptor": Descriptor}

    def fields(arg: tuple[Any, ...], name: str) -> list[str]:
        names = [f"{name}_{index}" for index in range(len(arg))]
        pairs = sorted(zip(arg, names, strict=True), key=lambda pair: isinstance(pair[0], tuple))  # quick tests first
        return [f"[{', '.join(names)}] = {name}", *(line for pair in pairs for line in test(*pair))]

    def test(arg: Any, name: str) -> list[str]:
        scope[f"k{name}"], source = classify(arg)
        lines = [f"if not ({source.format(x=name, kind=f'k{name}')}): return False"]
        if isinstance(arg, tuple):
            lines += fields(arg, name)
        if not _is_settings(arg):
            return lines
        scope[last := f"last_{name}"] = arg
        lines.append(f"{last} = {name}")
        return [f"global {last}", f"if {name} is not {last}:", *(f"    {line}" for line in lines)]

    exec("\n    ".join(["def matches(x):", *fields(args, "x"), "return True"]), scope)
    return scope["matches"]


def _is_settings(arg: Any) -> bool:
    if isinstance(arg, tuple):
        return not any(isinstance(field, (torch.Tensor, Descriptor)) for field in flatten(arg))
    return dataclasses.is_dataclass(arg)
