"""The Python in the README and the docs runs, and they list what is public."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

import kvattn
from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec, PageAllocator, Rotary, SummaryDecode
from kvattn.compat import flashinfer
from kvattn.path import PathDecoder
from tests.project import signatures

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "page", ["README.md", *(f"docs/{name}.md" for name in ("api", "formats", "latent", "picked", "sharing", "summary"))]
)
def test_examples_run(page):
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)), names)
    assert names["out"].isfinite().all()
    assert names["out"].any()


def members(thing):
    fields = {field.name for field in dataclasses.fields(thing)} if dataclasses.is_dataclass(thing) else set()
    return {name for name in dir(thing) if not name.startswith("_")} - fields


def test_api_page_lists_exactly_the_public_names_and_members():
    table = (ROOT / "docs/api.md").read_text(encoding="utf-8").split("\n\n")[2]
    rows = [line.split("|") for line in table.splitlines()[2:]]
    listed = {row[1].strip(" `"): set(re.findall(r"`(\w+)`", row[3])) - {"in"} for row in rows}
    assert sorted(listed) == sorted(kvattn.__all__)

    spec = AttentionSpec(1, 1, 16, torch.float32, rotary=Rotary(1e4, 8), summary=SummaryDecode(128))
    backend, step = AttentionBackend(spec, num_layers=1, num_pages=1, device="cpu"), AttentionMetadata([0], [], [])
    cache = backend.cache
    for thing in (spec, spec.rotary, spec.summary, backend, step, backend.plan(step), cache, PageAllocator(cache)):
        assert members(thing) == listed[type(thing).__name__]


def test_api_page_has_todays_signatures():
    current = signatures.current()
    if signatures.BLOCK.search(signatures.PAGE.read_text(encoding="utf-8"))[0] != current:
        pytest.fail(f"`python -m tests.project.signatures` puts this in docs/api.md:\n\n{current}", pytrace=False)


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!\w+://)([^)#\s]*)#?([^)\s]*)[) ]", page.read_text(encoding="utf-8")):
        target = page.parent / (name or page.name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_other_pages_name_every_public_member():
    decoder = PathDecoder(AttentionSpec(1, 1, 16, torch.float32), num_pages=1, device="cpu")
    wrappers = [getattr(flashinfer, name)(torch.empty(0)) for name in flashinfer.__all__ if name.startswith("Batch")]
    wrappers.append(flashinfer.MultiLevelCascadeAttentionWrapper(1, torch.empty(0)))
    for page, things in (("path.md", [decoder]), ("flashinfer.md", wrappers)):
        named = set(re.findall(r"`(\w+)`", (ROOT / "docs" / page).read_text(encoding="utf-8")))
        assert set().union(*map(members, things)) <= named
