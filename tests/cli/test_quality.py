"""`python -m kvattn quality`. `tests/project/test_damaged_files.py` has what it says of bad files."""

import json
import math
import runpy
import sys
from unittest import mock

import pytest
import torch

from kvattn import AttentionBackend, AttentionMetadata, AttentionSpec
from kvattn.cli.quality import command, decoder, report, settings, texts
from kvattn.cli.quality.measure import Outcome, Score, cheapest, measure, score
from kvattn.cli.quality.settings import EXACT, FORMATS, Allowance, LayerShape, Setting
from tests.support import families

SPARSE, FP8 = Setting("16-bit", Allowance("96", 96)), Setting("fp8_e5m2", None)
IDS = families.tokens(204)[0].tolist()


def check_family(model):
    """With no rounding, dense decodes give what the model does in one pass. A budget and a format each change that."""
    runner, prompt, fed = decoder.Decoder(model, [EXACT, SPARSE]), IDS[:200], IDS[200:]
    model.set_attn_implementation("eager")
    positions = torch.arange(len(IDS))[None]  # as `generate` gives them
    expected = model(torch.tensor([IDS]), position_ids=positions, use_cache=False).logits[0, 200:].log_softmax(-1)
    with mock.patch.object(decoder, "_CHUNK", 64), mock.patch.object(decoder, "as_stored", lambda _, *kv: kv):
        cache = runner.prefill(prompt, EXACT.format)
        sparse, dense = (runner.decode(cache, fed, setting) for setting in (SPARSE, EXACT))
    assert (dense - expected).abs().max() < 1e-3 * expected.std()
    for other in (sparse, runner.decode(runner.prefill(prompt, FP8.format), fed, FP8)):
        assert (other - dense).abs().max() > 1e-3 * expected.std()
    return runner


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "gpt_oss", "lfm2", "bamba", "minimax", "deepseek_v3"])
def test_decodes_are_the_models_own_and_every_setting_takes_effect(family):
    window = 8 if family in ("gemma2", "gpt_oss") else None
    runner = check_family(families.build(family, window))
    assert {layer.window for layer in runner.layers} == {window, None}


@pytest.mark.parametrize(
    ("family", "reason"), [("bloom", "attention of its own"), ("mistral", "sliding window.*--budgets with no value")]
)
def test_a_model_that_cannot_be_served_is_refused_before_any_long_run(family, reason):
    with pytest.raises(ValueError, match=reason):
        decoder.Decoder(families.build(family, window=8), [EXACT, SPARSE])


@pytest.mark.parametrize("format", FORMATS)
def test_attention_over_rounded_keys_is_attention_over_a_cache_of_that_format(format, seeded):
    q, k, v = (3 * torch.randn(1, 2, 40, 64).bfloat16() for _ in "qkv")

    def attend(spec, *kv):
        backend = AttentionBackend(spec, num_layers=1, num_pages=3, device="cpu")
        plan = backend.plan(AttentionMetadata([0, 40], [40], [[0, 1, 2]]))
        return backend.forward(0, *(x[0].transpose(0, 1).to(spec.dtype) for x in (q, *kv)), plan)

    stored = settings.as_stored(format, k.float(), v.float())
    settings.as_stored(format, v, k)  # which must not change what was returned
    real = attend(AttentionSpec(2, 2, 64, torch.bfloat16, **FORMATS[format]), k, v)
    assert torch.equal(attend(AttentionSpec(2, 2, 64, torch.float32), *stored).bfloat16(), real)
    assert torch.equal(stored[0], k) == (format == EXACT.format)


def test_a_format_that_cannot_hold_the_heads_is_refused_before_any_long_run():
    with pytest.raises(ValueError, match="leave k6v4 out of --formats"):
        decoder.Decoder(families.build("llama", window=8), [EXACT, Setting("k6v4", None), FP8])


def test_bytes_count_summaries_whole_blocks_and_windows():
    full, windowed = (LayerShape(2, 128, 128, torch.float32, window) for window in (None, 100))
    assert settings.bytes_read(EXACT, [full, windowed], 1600) == (1600 + 100) * 2 * 512
    assert settings.bytes_read(Setting("k6v4", None), [full], 1600) == 1600 * 2 * 176
    sparse = Setting("fp8_e4m3", Allowance("", 200))
    assert settings.bytes_read(sparse, [full, windowed], 1600) == (208 + 100) * 2 * 256 + 100 * 2 * 6 * 128


def test_scores_are_as_defined():
    exact, predicted = torch.tensor([[[0.75, 0.25, 0], [0.6, 0.4, 0]], [[0.75, 0.25, 0], [0.2, 0.8, 0]]]).log()
    kl = (0.6 * math.log(3) + 0.4 * math.log(0.5)) / 2
    assert score(predicted, exact, [1, 0]) == pytest.approx((kl, 0.5, (0.25 * 0.2) ** -0.5))


def outcome(setting, gain, *kls, passkeys=(True, False)):
    return Outcome(setting, gain, {str(text): Score(kl, 1, 1) for text, kl in enumerate(kls)}, list(passkeys))


def test_the_cheapest_is_within_the_bound_on_every_text_and_loses_no_passkey(tmp_path):
    outcomes = [
        outcome(EXACT, 1, 0, 0),
        outcome(FP8, 2, 0.001, 0.002),
        outcome(SPARSE, 3, 0.001, 0.009),
        outcome(SPARSE, 4, 0.001, 0.02),
        outcome(SPARSE, 5, 0.001, 0.001, passkeys=(False, True)),
        outcome(SPARSE, 6, 0.001, math.nan),
    ]
    assert [cheapest(outcomes, bound).gain for bound in (1e-4, 0.005, 0.01, 9)] == [1, 2, 3, 4]
    assert report.verdict(outcomes, 1e-4).startswith("No setting")
    assert report.verdict(outcomes, 0.01).endswith("16-bit, 96 (96 tokens), which reads 3.0 times fewer bytes.")
    report.write(outcomes, "a $title$", 0.01, tmp_path)
    assert "| 1 of 2, 1 " in (tmp_path / "quality.md").read_text(encoding="utf-8")


class Characters:
    def encode(self, text, **_):
        return list(text.encode())

    def decode(self, ids):
        return bytes(ids).decode()


def test_passkeys_lie_at_even_depths_in_a_text_of_the_same_length():
    plain, *hidden = texts.trials(Characters(), ids := [ord("x")] * 1001, last=10, depths=4)
    assert (plain.prompt + plain.decoded, len(plain.decoded) - 1) == (ids, 10)
    for depth, trial in enumerate(hidden):
        prompt, key = bytes(trial.prompt).decode(), bytes(trial.decoded[-trial.digits :]).decode()
        assert (len(trial.prompt + trial.decoded), len(key), prompt.count(key)) == (1001, 5, 2)
        assert prompt.index("\n") / prompt.count("x") == pytest.approx((depth + 0.5) / 4, abs=0.01)


def test_a_format_is_prefilled_once_for_all_of_its_budgets():
    compared = settings.combine(["fp8_e4m3"], [Allowance("96", 96), Allowance("1/2", 100), Allowance("100", 100)])
    assert [each.label for each in compared] == ["16-bit, dense", "fp8_e4m3, dense", "fp8_e4m3, 100", "fp8_e4m3, 96"]
    runner = decoder.Decoder(families.build("llama"), compared)
    with mock.patch.object(runner, "prefill", wraps=runner.prefill) as prefill:
        outcomes = measure(runner, compared, {"text": [texts.Trial(IDS[:200], IDS[200:])]}, 203)
    assert [call.args[1] for call in prefill.call_args_list] == ["16-bit", "fp8_e4m3"]
    assert [each.worst_kl > 0 for each in outcomes] == [False, True, True, True]


def test_a_setting_that_takes_no_effect_is_not_passed_as_harmless():
    idle = Setting("16-bit", Allowance("200", 200))  # its 13 blocks hold every token
    runner = decoder.Decoder(families.build("llama"), [EXACT, idle])
    with pytest.raises(ValueError, match="16-bit, 200 changed no bit"):
        measure(runner, [EXACT, idle], {"text": [texts.Trial(IDS[:200], IDS[200:])]}, 203)


def test_quick_changes_only_the_defaults():
    args = command.parse(["model", "--quick", "--last=5"])
    assert (args.tokens, args.last, args.depths) == (2048, 5, 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budgets", "12%"], "a count of tokens such as 512"),
        (["--budgets", "1/0"], "a count of tokens such as 512"),
        (["--budgets", "8192"], "holds all 8192 tokens"),
        (["--tokens=1024"], "a budget of 1/16 is too small"),
        (["--budgets", "--formats", "16-bit"], "nothing to compare"),
        (["--device=cuda:99"], "cuda:99"),
        (["--last=0"], "--last must be"),
        (["--depths=-1"], "--depths must be"),
        (["--max-kl=nan"], "--max-kl must be"),
        (["--formats=int3"], "invalid choice"),
    ],
    ids=str,
)
def test_a_bad_flag_is_named_before_anything_loads(flags, message, capsys):
    with pytest.raises(SystemExit) as raised:
        command.main(["no such model", *flags])
    assert message in f"{raised.value}{capsys.readouterr().err}"


def test_a_missing_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r"transformers is missing: run pip install 'kvattn\[quality\]'"):
        command.main(["model"])


@pytest.mark.parametrize(("words", "usage"), [([], "kvattn [-h] [--device"), (["quality"], "kvattn quality [-h]")])
def test_the_first_word_picks_the_command(words, usage, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["kvattn", *words, "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module("kvattn", run_name="__main__")
    assert capsys.readouterr().out.startswith(f"usage: python -m {usage}")


@pytest.mark.checkpoint
def test_smollm2_finds_a_passkey_and_a_smaller_budget_is_worse(tmp_path, capsys):
    sizes = ["--tokens=400", "--last=8", "--depths=1", "--budgets", "1/2", "1/4", "--formats=16-bit", "--max-kl=0.02"]
    command.main(["HuggingFaceTB/SmolLM2-135M-Instruct", *sizes, "--text=code", f"--out={tmp_path}"])
    exact, half, quarter = json.loads((tmp_path / "quality.json").read_text())
    assert exact["texts"]["code"]["kl"] == 0 < half["texts"]["code"]["kl"] < quarter["texts"]["code"]["kl"]
    assert exact["passkeys"] == [True]
    assert (tmp_path / "quality.md").read_text(encoding="utf-8") in capsys.readouterr().out
    assert (tmp_path / "quality.png").stat().st_size
