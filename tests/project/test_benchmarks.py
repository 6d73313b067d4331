"""Our side of the benchmarks that need a GPU, at toy sizes: it runs, and its check can tell right from wrong."""

import sys

import pytest
import torch

import kvattn.compat.flashinfer as compat
from benchmarks import compact, contest, drop_in, indexer, latent, prompts, summary
from benchmarks.cases import Case, Shape
from benchmarks.scoreboard import OUR_WORST_ERROR
from tests.support.harness import GPU

pytestmark = [pytest.mark.usefixtures("seeded"), pytest.mark.skipif(GPU, reason="there they take gigabytes")]
SMALL = Shape((4, 2, 64))
CONTESTS = {
    "int8": lambda: compact.against_bf16(Case("", [(1, 40), (20, 33)], SMALL), "int8"),
    "k6v4": lambda: compact.against_bf16(Case("", [(1, 40), (20, 33)], SMALL), "k6v4"),
    "latent": lambda: latent.row(2, 2, 128, new=2),
    "latent fp8": lambda: latent.row(2, 2, 64, storage="fp8"),
    "picked": lambda: latent.row(2, 2, 128, picks=16),
    "picked fp8_ds_mla": lambda: latent.row(2, 1, 128, 5, "fp8_ds_mla", picks=16),
    "indexer": lambda: indexer.row(2, 128, new=3, count=16),
    "expanded": lambda: prompts.unpaged(Shape((2, 2, 192), value_dim=128), 2, 20, causal=True),
    "encoder": lambda: prompts.unpaged(SMALL, 2, 20, causal=False),
    "spans": lambda: prompts.with_images(SMALL, 2, 40, image=9, every=15),
}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    def every_layer_once(runs, layers, *_):
        return {name: float(len([run(layer) for layer in range(layers)])) for name, run in runs.items()}

    for module in (contest, summary, drop_in):
        monkeypatch.setattr(module, "microseconds_per_layer", every_layer_once)


@pytest.mark.parametrize("name", CONTESTS)
def test_our_output_passes_the_check_and_another_layers_does_not(name):
    made = CONTESTS[name]()
    assert made.error_of("kvattn", made.ours) <= OUR_WORST_ERROR
    assert made.error_of("kvattn", lambda _: made.ours(1)) > 0.1


def test_a_peer_that_is_absent_or_wrong_is_left_out_of_the_table(capsys):
    made = CONTESTS["encoder"]()
    made.peers = {
        "absent": lambda: __import__("no_such_peer"),
        "wrong": lambda: lambda _: made.ours(1),
        "none": lambda: None,
    }
    made.peers["sound"] = lambda: made.ours
    lines = contest.table([contest.measure(made)]).splitlines()
    assert lines[0] == "| Case | kvattn, µs | sound, µs | Ratio | kvattn's error |"
    assert lines[2].startswith("| 2x20, 4/2 x 64 | 2.0 | 2.0 | 1.00 |")
    assert [line.split()[4] for line in capsys.readouterr().out.splitlines()] == ["absent", "wrong"]


@pytest.mark.parametrize("table", ["speed", "drafts", "compact"])
def test_summary_tables_pass_their_checks(monkeypatch, table):
    monkeypatch.setattr(summary, "LONG", [(1, 1024, 128)])
    assert "| 1x1k | 128 | 2.0 |" in summary.TABLES[table]()


def test_compact_write_rotates_q_as_its_peer_does(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer", compat)
    match = drop_in.rotary_and_write(1, 2, "k6v4")
    for peer in match.peers.values():
        torch.testing.assert_close(match.ours(0).flatten(), peer(0).flatten(), atol=0.04, rtol=0)
