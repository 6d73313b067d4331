"""The footprint benchmark runs what it says that it times."""

import subprocess

import pytest

import kvattn
from benchmarks import first_token, footprint
from kvattn.compat import flashinfer
from tests.support.harness import BF16, DEVICE, TOLERANCE


@pytest.mark.parametrize(
    ("run", "library"),
    [(first_token.with_kvattn, kvattn), (first_token.with_flashinfer, flashinfer)],
    ids=["kvattn", "FlashInfer's API"],
)
def test_the_first_token_is_right(seeded, run, library):
    qkv = first_token.inputs(DEVICE)
    assert first_token.error(run(library, *qkv), *qkv) < TOLERANCE[BF16]


def test_a_fresh_process_has_empty_caches(monkeypatch, tmp_path):
    (tmp_path / "kernel").touch()
    names = ["TRITON_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"]
    for name in names:
        monkeypatch.setenv(name, str(tmp_path))
    count = f"import glob, os; print('noise'); print(sum(len(glob.glob(os.environ[n] + '/*')) for n in {names}))"
    assert footprint.in_fresh_process(count, 600) == 0


def test_a_process_that_fails_or_never_ends_gives_no_figure():
    with pytest.raises(subprocess.CalledProcessError):
        footprint.in_fresh_process("print(1); raise SystemExit(1)", 600)
    with pytest.raises(subprocess.TimeoutExpired):
        footprint.in_fresh_process("import signal; signal.pause()", 0.1)
