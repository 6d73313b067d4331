"""Each cell of docs/engines.md names a test of that engine, of the kind that the cell says. CI runs those tests."""

import ast
import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/engines.md"
FOLDERS = ("vllm/", "sglang/", "test_transformers")
ROWS = [line.split("|")[1:-1] for line in PAGE.read_text(encoding="utf-8").split("\n\n")[3].splitlines()[2:]]
CELLS = [
    pytest.param(folder, cell.strip(), id=f"{row[0].strip()}-{folder}")
    for row in ROWS
    for folder, cell in zip(FOLDERS, row[1:], strict=True)
    if cell.strip()
]


@pytest.mark.parametrize(("folder", "cell"), CELLS)
def test_a_cell_says_what_its_test_does(folder, cell):
    says, path, name = re.fullmatch(r'\[(.+)\]\((\S+) "(\w+)"\)', cell).groups()
    assert path.startswith(f"../tests/integrations/{folder}")
    source = (PAGE.parent / path).read_text(encoding="utf-8")
    (test,) = (node for node in ast.walk(ast.parse(source)) if getattr(node, "name", None) == name)
    marks = [*map(ast.unparse, test.decorator_list), *re.findall(r"^pytestmark = .*", source, re.MULTILINE)]
    needs_gpu = any(re.match(r"(pytestmark.*)?pytest\.mark\.gpu", mark) for mark in marks)
    refuses = re.search("refused|declined|is_told", name) and re.search("raises|assert_refused", ast.unparse(test))
    assert says in (["GPU"] if needs_gpu else ["Refused"] if refuses else ["CPU", "CPU, GPU"])
