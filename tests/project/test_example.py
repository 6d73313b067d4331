"""The example, end to end."""

import generate
import llama
import pytest
import torch
import transformers
from engine import Engine, Request

from kvattn import AttentionBackend, AttentionSpec
from tests import replay
from tests.support.harness import DEVICE, FP32, GPU


def answer(model, prompts, new_tokens, provider="auto", num_pages=64, **limits):
    spec = AttentionSpec.from_hf_config(model.config, dtype=FP32)
    backend = AttentionBackend(
        spec, num_layers=len(model.layers), num_pages=num_pages, device=DEVICE, provider=provider
    )
    requests, steps = [Request(prompt, new_tokens) for prompt in prompts], []
    plan = backend.plan
    backend.plan = lambda metadata, **options: steps.append(metadata) or plan(metadata, **options)
    engine = Engine(model, backend, graphs=GPU, **limits)
    assert sum(map(len, engine.generate(requests, 0.0, stop=()))) == len(prompts) * new_tokens
    assert engine.allocator.num_free_pages == num_pages
    return [request.answer for request in requests], steps


def greedy(reference, prompts, new_tokens):
    settings = transformers.GenerationConfig(
        max_new_tokens=new_tokens, do_sample=False, eos_token_id=-1, pad_token_id=0
    )
    ids = [torch.tensor([prompt]) for prompt in prompts]
    return [reference.generate(x, settings, attention_mask=torch.ones_like(x))[0, x.shape[1] :].tolist() for x in ids]


@pytest.mark.checkpoint
def test_smollm2_gives_the_greedy_tokens_of_transformers_with_chunks_and_mixed_batches():
    folder = llama.fetch(generate.DEFAULT_MODEL)
    questions = ["Why is the sky blue?", "Paged attention keeps keys in blocks. " * 6 + "Explain.", "Write a poem."]
    prompts = [generate.ChatText(folder).encode(question) for question in questions]
    got, steps = answer(llama.load(folder, torch.device(DEVICE), FP32), prompts, 12, max_batch=2, chunk=24)
    assert any(step.query_start[1] == 1 and step.max_query_len > 1 for step in steps), (
        "no step mixed a decode with a chunk"
    )
    assert got == greedy(transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=FP32), prompts, 12)


@pytest.mark.checkpoint
def test_real_activations_match_the_oracle(provider):
    errors, _ = replay.check(replay.record(tokens=48, layers=(11,)), provider)
    assert len(errors) == 3


def test_the_weights_come_from_the_commit_whose_config_was_checked(tmp_path, monkeypatch):
    """The hub's main branch moves on between the two downloads."""
    save_tiny("llama", checked := tmp_path / "12fd25f")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, file: checked / file)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda _, revision="later", **__: tmp_path / revision)
    assert llama.fetch("some/model") == checked


def save_tiny(family, folder):
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
    }
    config = transformers.AutoConfig.for_model(
        family, **sizes, num_hidden_layers=2, vocab_size=99, initializer_range=0.3
    )
    torch.manual_seed(0)
    reference = transformers.AutoModelForCausalLM.from_config(config).eval()
    reference.save_pretrained(folder)
    return reference


@pytest.mark.parametrize("family", llama.ARCHITECTURES)
def test_each_architecture_loads_from_a_folder_and_survives_preemption(family, tmp_path):
    reference, prompts = save_tiny(family, tmp_path), [[5, 6, 7], list(range(10, 21)), [9]]
    model = llama.load(llama.fetch(str(tmp_path)), torch.device(DEVICE), FP32)
    got, steps = answer(model, prompts, 36, num_pages=5, max_batch=3, chunk=8)
    assert sum(step.query_start[-1] for step in steps) > sum(len(prompt) + 35 for prompt in prompts), (
        "nothing was preempted"
    )
    assert got == greedy(reference, prompts, 36)


def test_every_provider_generates_the_same_tokens(provider, tmp_path):
    reference, prompts = save_tiny("llama", tmp_path), [list(range(1, 30)), [4, 2]]
    got, _ = answer(llama.load(tmp_path, torch.device(DEVICE), FP32), prompts, 4, provider, max_batch=2, chunk=20)
    assert got == greedy(reference, prompts, 4)


@pytest.mark.parametrize(
    ("limits", "preempts"),
    [({"max_batch": 4}, False), ({"max_batch": 2}, False), ({"max_batch": 4, "num_pages": 6}, True)],
    ids=str,
)
def test_requests_with_one_prompt_fork_its_pages(limits, preempts, tmp_path):
    reference, prompts = save_tiny("llama", tmp_path), [list(range(1, 41))] * 3 + [[7]] * 2
    got, steps = answer(llama.load(tmp_path, torch.device(DEVICE), FP32), prompts, 20, chunk=24, **limits)
    assert got == greedy(reference, prompts, 20)
    assert any(len(step.kv_lens) > 1 and step.block_table[0][:2] == step.block_table[1][:2] for step in steps)
    computed = sum(step.query_start[-1] for step in steps)
    assert computed > 39 + 5 * 20 if preempts else computed == 39 + 5 * 20


def test_several_answers_to_each_prompt_are_sampled_apart(capsys):
    flags = ["--answers=3", "--temperature=1", "--max-new-tokens=20", "--prompt", "one " * 12, "--prompt", "two"]
    generate.main(["--random-weights", "tiny", *flags])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0:18:3] == [f"> {prompt} ({n} of 3)" for prompt in ("one " * 12, "two") for n in (1, 2, 3)]
    assert len({line.split()[0] for line in lines[1:9:3]}) == 3
    assert lines[-1].startswith("120 new tokens")
    with pytest.raises(SystemExit):
        generate.main(["--answers=2"])
    assert "also give a --temperature" in capsys.readouterr().err


def test_sharing_says_what_it_saved_and_changes_no_answer(capsys):
    def sample(*flags):
        sizes = ["--answers=4", "--temperature=1", "--max-new-tokens=5", "--dtype=float32", "--chunk=600"]
        generate.main(["--random-weights=tiny", "--prompt", "x" * 520, *sizes, *flags])
        *answers, saving, _, _ = capsys.readouterr().out.splitlines()
        return answers, saving

    # The first answer reads the prompt, and stays a step ahead. Four steps have four decodes, and one has three.
    needed = 4 * sum(range(520, 525))
    answers, saving = sample()
    assert saving == f"sharing saved 69% of the reads: {needed - (4 * 3 + 2) * 512:,} keys in place of {needed:,}"
    assert sample("--no-sharing") == (answers, f"sharing saved 0% of the reads: {needed:,} keys in place of {needed:,}")


def test_answers_are_streamed_in_order_and_end_with_the_speed(capsys):
    generate.main(
        [
            "--random-weights",
            "tiny",
            "--prompt",
            "one",
            "--prompt",
            "two",
            "--max-new-tokens",
            "3",
            "--temperature",
            "0.7",
        ]
    )
    lines = capsys.readouterr().out.splitlines()
    assert [lines[0], len(lines[1].split()), lines[3], len(lines[4].split())] == ["> one", 3, "> two", 3]
    assert lines[-1].startswith("6 new tokens")
    assert lines[-1].endswith("tokens per second")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "x" * 9000], "prompt 1 is too long"),
        (["--prompt", "x", "--prompt", ""], "prompt 2 is empty"),
        (["--num-pages", "1"], "the cache is full"),
        (["--num-pages", "2"], "the cache is full"),
        (["--provider", "fastest"], "provider must be one of"),
        (["--device", "cuda:99"], "not available"),
    ],
)
def test_what_cannot_run_gets_one_line(arguments, message):
    with pytest.raises(SystemExit, match=f"^error: [^\n]*{message}[^\n]*$"):
        generate.main(["--random-weights", "tiny", *arguments])


def test_a_kv_format_reaches_the_backend(monkeypatch, capsys):
    backends, engine = [], generate.Engine
    monkeypatch.setattr(
        generate, "Engine", lambda *given, **named: backends.append(given[1]) or engine(*given, **named)
    )
    generate.main(["--random-weights", "tiny", "--max-new-tokens", "3", "--kv-format", "int8"])
    assert backends[0].spec.kv_format == "int8"
    assert backends[0].cache.read(0, range(16))[0].any()
    assert len(capsys.readouterr().out.splitlines()[1].split()) == 3


def test_a_summary_budget_changes_only_what_follows_a_long_prompt(capsys):
    answers = []
    for flags in ([], ["--summary-budget", "96"]):
        prompts = ["--prompt", "short", "--prompt", " ".join(map(str, range(150)))]
        generate.main(["--random-weights", "tiny", "--dtype", "float32", "--max-new-tokens", "12", *prompts, *flags])
        answers.append(capsys.readouterr().out.splitlines())
    dense, sparse = answers
    assert sparse[1] == dense[1]
    assert sparse[4].split()[0] == dense[4].split()[0]
    assert sparse[4] != dense[4]
    assert "summary decode" in sparse[-2]
    assert sparse[-3].startswith("summary decode saved 7")


@pytest.mark.checkpoint
def test_real_activations_select_the_same_blocks(provider):
    assert replay.compare_selections(replay.record(tokens=300, layers=(11,)), provider, last=2)[11] > 0.9
