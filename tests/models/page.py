"""The sweep's results in docs/models.md. `python -m tests.models.page` runs it, and rewrites them."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
TABLE = re.compile(r"^With transformers (\S+):\n\n(?:\|.*\n)*", re.MULTILINE)


def published():
    """The table's text, its release of transformers, and each family's result."""
    table = TABLE.search(PAGE.read_text(encoding="utf-8"))
    rows = re.findall(r"^\| (.+?) \| \d+ \| (.+) \|$", table[0], re.MULTILINE)
    return table[0], table[1], {family: result for result, names in rows for family in names.split(", ")}


def release(version):
    return ".".join(version.split(".")[:2])


def table(version, results):
    groups = {}
    for family, result in sorted(results.items()):
        groups.setdefault(result, []).append(family)
    rows = [f"With transformers {version}:", "", "| Result | Count | `model_type` |", "|---|---|---|"]
    for result in sorted(groups, key=lambda result: (result.startswith("Refused"), -len(groups[result]), result)):
        rows.append(f"| {result} | {len(groups[result])} | {', '.join(groups[result])} |")
    return "\n".join(rows) + "\n"


if __name__ == "__main__":
    import transformers

    from tests.models.sweep import result_of
    from tests.support.families import DECODERS

    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    fresh = table(release(transformers.__version__), {family: result_of(family) for family in DECODERS})
    PAGE.write_text(TABLE.sub(fresh, PAGE.read_text(encoding="utf-8")), encoding="utf-8")
