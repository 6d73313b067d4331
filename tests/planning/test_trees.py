"""From `parents` to `Step.tree`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvattn import AttentionMetadata, Rotary
from kvattn.planning import trees
from tests.support.harness import DEVICE, int32, make_backend, make_spec, resident

ROTARY = make_spec(rotary=Rotary(1e4, 8))


@st.composite
def forests(draw):
    """Each request's parents, a few of them bad."""
    sizes = draw(st.lists(st.integers(0, 9), max_size=4))
    wild = st.sampled_from([-2, 9, 2**31 - 1, -(2**31)])
    return [[draw(st.integers(-1, t - 1) if draw(st.integers(0, 9)) else wild) for t in range(size)] for size in sizes]


def ancestry(parents, token):
    """The token and its ancestors, or None if one of them has a bad parent."""
    line = [token]
    while 0 <= parents[line[-1]] < line[-1]:
        line.append(parents[line[-1]])
    return line if parents[line[-1]] == -1 else None


@settings(max_examples=200, deadline=None, derandomize=True)
@given(forests(), st.lists(st.integers(-3, 3), max_size=3))
def test_enter_and_exit_say_who_descends_from_whom(forest, padding):
    sizes = [len(parents) for parents in forest]
    starts, flat = int32([0, *sizes]).cumsum(0), int32([parent for own in (*forest, padding) for parent in own])
    tree, positions = trees.build(flat, starts, int32(sizes) + 5, max(sizes, default=0))
    assert (tree.dtype, tree.shape, tree.is_contiguous()) == (torch.int32, (len(flat), 3), True)
    assert not tree[sum(sizes) :].any()
    assert not positions[sum(sizes) :].any()
    for parents, first in zip(forest, starts.tolist(), strict=False):
        own = tree[first : first + len(parents)].tolist()
        for token, (depth, enter, _) in enumerate(own):
            line = ancestry(parents, token)
            assert depth == (len(line) - 1 if line else -1)
            if line:
                assert [n for n, (_, low, high) in enumerate(own) if low <= enter < high] == line[::-1]
                assert positions[first + token] == 5 + depth


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.integers(-9, 9), max_size=8), st.lists(st.integers(-9, 9), min_size=1, max_size=4))
def test_lengths_that_make_no_sense_lead_nothing_out_of_bounds(parents, starts):
    tree, _ = trees.build(int32(parents), int32(starts), int32(starts[1:]), 4)
    assert ((tree[:, 0] >= -1) & (tree[:, 0] < len(parents))).all()


def test_long_chain_beside_a_small_tree():
    tree, _ = trees.build(int32([-1, 0, 0, *range(-1, 8191)]), int32([0, 3, 8195]), int32([3, 8192]), 8192)
    assert tree.tolist() == [[0, 0, 3], [1, 1, 2], [1, 2, 3], *([t, t, 8192] for t in range(8192))]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("on_device", ["", "parents", "kv_lens", "query_start kv_lens parents"])
def test_plan_holds_the_tree_and_its_positions(as_if_on_device, on_device, static):
    backend = make_backend("torch", ROTARY)
    lists = {"query_start": [0, 3, 4], "kv_lens": [9, 1], "parents": [-1, 0, 0, -1]}
    lists |= {name: resident(lists[name]) for name in on_device.split()}
    out = backend.static_plan(3, 6, 16) if static else None
    step = backend.plan(AttentionMetadata(block_table=[[0], [1]], **lists), out=out)._step
    assert step.tree[:4].tolist() == [[0, 0, 3], [1, 1, 2], [1, 2, 3], [0, 0, 1]]
    assert step.positions[:4].tolist() == [6, 7, 7, 0]
    assert (step.tree.device.type, step.max_tokens, step.right) == (DEVICE, 4, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"parents": [-1, 0, 0]}, ValueError, r"parents\[2\] .* from -1 to -1, got 0"),
        ({"parents": [-1, 1, -1]}, ValueError, r"parents\[1\] .* from -1 to 0, got 1"),
        ({"parents": [-2, 0, -1]}, ValueError, r"parents\[0\]"),
        ({"parents": [-1, 0]}, ValueError, "parents must cover 3 tokens"),
        ({"parents": [-1.0, 0.0, -1.0]}, TypeError, "parents must hold integers"),
        ({"parents": [-1, 0, -1], "causal": False}, ValueError, "parents cannot be combined with causal=False"),
        ({"parents": [-1, 0, -1], "mask": [[True] * 2] * 3}, ValueError, "parents and mask"),
        ({"parents": [-1, 0, -1]}, ValueError, r"positions\[1\] must be from 0 to 7"),
    ],
)
def test_bad_parents_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        make_backend("torch", ROTARY).plan(AttentionMetadata([0, 2, 3], [9, 1], [[0], [1]], **options))
