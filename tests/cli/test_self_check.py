"""`python -m kvattn`."""

import pytest
import torch

from kvattn.cli.self_check import main
from kvattn.providers import choose
from kvattn.providers.torch import sparse


def test_it_reports_versions_and_providers_and_passes(capsys):
    main([])
    report = capsys.readouterr().out
    assert f"torch {torch.__version__.split('+')[0]}" in report
    assert "  decode: " in report
    assert report.count("self-check: passed") == 3


def test_it_notices_a_wrong_choice_of_blocks(monkeypatch, capsys):
    monkeypatch.setattr(sparse, "_shares", lambda masses, sinks: masses.new_zeros(len(masses), masses.shape[2]))
    with pytest.raises(SystemExit, match="a self-check failed"):
        main(["--provider", "torch"])
    assert capsys.readouterr().out.count("self-check: FAILED") == 1


def test_a_feature_that_the_named_provider_lacks_is_skipped(monkeypatch, capsys):
    make = choose._make

    def make_without_fp8(name, spec, *rest, **named):
        return "no fp8" if spec.kv_dtype.itemsize == 1 else make(name, spec, *rest, **named)

    monkeypatch.setattr(choose, "_make", make_without_fp8)
    main(["--provider", "torch"])
    report = capsys.readouterr().out
    assert "skipped: provider 'torch' cannot serve this: no fp8" in report
    assert report.count("self-check: passed") == 2


@pytest.mark.parametrize("arguments", [["--device", "cuda:99"], ["--provider", "fastest"]])
def test_a_bad_flag_gets_one_line(arguments):
    with pytest.raises(SystemExit, match=r"^error: [^\n]*$"):
        main(arguments)
