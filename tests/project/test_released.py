"""A program written against version 0.1.0 keeps working, and what it saved still loads. See `released/record.py`."""

import io
from dataclasses import fields, replace
from inspect import Parameter, signature

import pytest
import torch

from tests.project.released import program, record
from tests.support.harness import DEVICE, FP16, FP32, GPU, TRITON, assert_close


def read_parameters(text):
    return signature(eval(f"lambda {text}: None"))


def broken_calls(old, new):
    """How a call that suits the old parameters could fail, or mean something else, with the new."""
    later, places = new.parameters, list(new.parameters)
    for place, (name, was) in enumerate(old.parameters.items()):
        if (now := later.get(name)) is None:
            yield f"{name} is gone"
        elif now.kind != was.kind and (was.kind, now.kind) != (was.KEYWORD_ONLY, was.POSITIONAL_OR_KEYWORD):
            yield f"{name} is passed in another way"
        elif was.kind < was.KEYWORD_ONLY and places.index(name) != place:
            yield f"{name} has moved"
        elif was.default is not was.empty and now.default != was.default:
            yield f"{name} has lost its default"
    for name, now in later.items():
        optional = now.default is not now.empty or now.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        if name not in old.parameters and not optional:
            yield f"{name} is new and required"


@pytest.mark.parametrize(
    ("new", "faults"),
    [
        ("a, b=1, *, c=2", []),
        ("a=0, b=1, d=0, c=2, *, e=0, **more", []),
        ("a, *, c=2", ["b is gone"]),
        ("a, *, b=1, c=2", ["b is passed in another way"]),
        ("a, d=0, b=1, *, c=2", ["b has moved"]),
        ("a, b, *, c=3", ["b has lost its default", "c has lost its default"]),
        ("a, b=1, *, c=2, d", ["d is new and required"]),
    ],
)
def test_only_new_optional_arguments_break_no_call(new, faults):
    assert list(broken_calls(read_parameters("a, b=1, *, c=2"), read_parameters(new))) == faults


def test_every_released_name_takes_the_calls_that_it_took():
    today, faults = dict(record.public_names()), []
    for line in (record.HERE / "signatures.txt").read_text(encoding="utf-8").splitlines():
        name, _, text = line.removesuffix(")").partition("(")
        if name not in today or (line.endswith(")") and today[name] is None):
            faults.append(f"{name} is gone")
        elif line.endswith(")"):
            faults += [f"{name}: {fault}" for fault in broken_calls(read_parameters(text), today[name])]
    assert not faults, "\n".join(faults)


def test_a_released_program_runs(seeded):
    results = list(program.run(DEVICE))
    assert len(results) == 10
    for got, want in results:
        assert_close(got, want, FP32)


def load(case):
    return torch.load(record.HERE / "saved.pt", weights_only=False)[case]


@pytest.mark.parametrize("case", record.OPTIONS)
def test_a_saved_spec_is_whole(case):
    spec, fresh = load(case)["spec"], record.make_spec(case)
    assert all(getattr(spec, field.name) == getattr(fresh, field.name) for field in fields(fresh))
    assert (spec, replace(spec), hash(spec), repr(spec)) == (fresh, fresh, hash(fresh), repr(fresh))


@pytest.mark.parametrize("provider", ["torch", *["triton"] * (TRITON and not GPU)])  # the cache is on the host
@pytest.mark.parametrize("case", record.OPTIONS)
def test_a_saved_cache_and_allocator_take_their_next_step(case, provider):
    saved = load(case)
    allocator = saved["allocator"]
    assert (allocator.length("a"), allocator.pages(("fork", 1)), allocator.num_free_pages) == (37, [3, 0, 1, 2, 4], 3)
    assert_close(record.resume(saved, provider), saved["out"].double(), FP16)
    for request in ("a", ("fork", 1), "new"):
        allocator.release(request)
    assert allocator.num_free_pages == record.PAGES


@pytest.mark.parametrize("case", record.OPTIONS)
def test_what_was_loaded_can_be_saved_again(case):
    torch.save(load(case), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_close(record.resume(saved), saved["out"].double(), FP16)
