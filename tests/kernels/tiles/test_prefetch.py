"""Decode guesses at its first pages before it may trust the schedule, so the guess must be safe on any words."""

import pytest
import torch

from tests.support.harness import HOPPER, assert_same_bits, make_batch

pytest.importorskip("triton")

import triton
import triton.language as tl

from kvattn.kernels.runtime import launch
from kvattn.kernels.runtime.views import Matrix
from kvattn.kernels.schedule.records import Schedule
from kvattn.kernels.tiles import prefetch
from kvattn.kernels.tiles.attention import Inputs


@pytest.mark.parametrize(
    ("table", "entries"),
    [
        (torch.zeros(3, 5), 15),
        (torch.zeros(3, 5)[:, :2], 12),
        (torch.zeros(5).expand(3, 5), 5),
        (torch.zeros(5).expand(0, 5), 0),
        (torch.zeros(3, 0), 0),
        (torch.zeros(2**16, 2**16, device="meta"), 2**31 - 1),
    ],
)
def test_guess_is_bounded_by_the_memory_of_the_table(table, entries):
    assert prefetch.readable_entries(Matrix.of(table)) == entries


@triton.jit
def guess(inputs, entries, V: tl.constexpr):
    prefetch.prefetch_piece(inputs, entries, tl.program_id(0), tl.program_id(1), V)


@pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
def test_guess_from_any_words_faults_nothing_and_changes_nothing():
    batch = make_batch("triton", [(1, 500), (1, 90)])
    before, provider = batch.attend_and_check()[0], batch.backend._provider
    words = torch.randint(-(2**31), 2**31, (16 + 8 * 4000,)) >> torch.randint(0, 32, (16 + 8 * 4000,))
    table = Matrix.of(batch.table.int().cuda())
    inputs = Inputs(None, provider._cache(batch.cache._layers[0]), table, None, Schedule(words.int().cuda(), 0))
    arguments = inputs, prefetch.readable_entries(table), provider.variant
    launch.launch(guess, provider.gpu, (4000, 1, 1), launch.Options(), *arguments)
    assert_same_bits(batch.backend.attend(0, batch.q, batch.backend.plan(batch.metadata()), return_lse=True)[0], before)
