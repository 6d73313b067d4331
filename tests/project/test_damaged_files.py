"""A file handed to the example or to `quality` gives a clean file's result, or one line that names the cause."""

import codecs
import json
import shutil

import generate
import pytest
import tokenizers
import transformers
from safetensors.torch import load, save

from kvattn.cli.quality import command, texts
from tests.project.test_example import save_tiny

TEXT = "".join(f"Line {number} of a café's text.\n" for number in range(20))
TEMPLATE = "{% for message in messages %}\n<s>{{ message.content }}\n{% endfor %}\n"
POINTER = b"version 1\noid sha256:00\nsize 12\n"  # what a clone has in place of a large file that was not fetched


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    save_tiny("llama", folder := tmp_path_factory.mktemp("clean"))
    words = ["<s>", "</s>", "<unk>", "\n", *map(chr, range(32, 127))]
    model = tokenizers.models.BPE({word: number for number, word in enumerate(words)}, [], unk_token="<unk>")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(model), eos_token="</s>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    (folder / "text.txt").write_text(TEXT, encoding="utf-8")
    return folder


@pytest.fixture
def changed(clean, tmp_path):
    def change(name, edit):
        """`edit` takes and gives the file's bytes, or None to delete it."""
        file = shutil.copytree(clean, tmp_path / "model") / name
        data = edit(file.read_bytes())
        file.unlink() if data is None else file.write_bytes(data)
        return file.parent

    return change


def example(folder):
    generate.main([f"--model={folder}", "--max-new-tokens=6", "--dtype=float32"])


def quality(folder):
    sizes = ["--tokens=300", "--last=2", "--budgets=1/2", "--depths=0"]
    command.main([str(folder), f"--text={folder / 'text.txt'}", f"--out={folder / 'out'}", *sizes])


def with_keys(**keys):
    return lambda data: json.dumps(json.loads(data) | keys).encode()


def cut(data):
    return data[: len(data) // 2]


def without_a_weight(data):
    return save({name: x for name, x in load(data).items() if name != "model.norm.weight"}, {"format": "pt"})


def with_a_larger_vocabulary(data):
    return data.replace(b'"e": 73', b'"e": 500')


FOR_BOTH = [
    ("config.json", cut, "config.json is not a JSON object"),
    ("config.json", lambda _: b"[]", "config.json is not a JSON object"),
    ("config.json", lambda data: data.decode().encode("utf-16"), "config.json is not a JSON object in .*UTF-8"),
    ("config.json", with_keys(hidden_size="64"), "hidden_size"),
    ("config.json", with_keys(intermediate_size=32), "do not match its config, starting with .*mlp"),
    ("tokenizer.json", lambda _: POINTER, "tokenizer.json is not a JSON object"),
    ("tokenizer.json", lambda _: None, "the tokenizer .* cannot be used"),
    ("tokenizer.json", with_keys(model=1), "the tokenizer .* cannot be used"),
    ("tokenizer.json", with_a_larger_vocabulary, "it gave 500, and vocab_size is 99"),
    ("tokenizer_config.json", lambda data: codecs.BOM_UTF8 + data, "tokenizer_config.json .* BOM"),
    ("tokenizer_config.json", cut, "tokenizer_config.json is not a JSON object"),
    ("tokenizer_config.json", with_keys(model_max_length="many"), "the tokenizer .* cannot be used"),
    ("model.safetensors", cut, "(?i)safetensor.* header"),
    ("model.safetensors", without_a_weight, "do not match its config, starting with .*norm.weight"),
    ("model.safetensors", lambda _: None, "safetensors"),
]
FOR_THE_EXAMPLE = [
    ("config.json", lambda _: None, "config.json"),
    ("config.json", with_keys(model_type="gpt2"), "model_type .* got 'gpt2'"),
    ("config.json", with_keys(hidden_act="gelu"), "hidden_act .* got 'gelu'"),
    ("config.json", with_keys(num_attention_heads=0), "num_attention_heads .* got 0"),
    ("config.json", with_keys(num_hidden_layers=None), "lacks num_hidden_layers"),
    ("config.json", with_keys(rms_norm_eps="1e-6"), "rms_norm_eps"),
    ("config.json", with_keys(tie_word_embeddings="false"), "tie_word_embeddings"),
    ("config.json", with_keys(max_position_embeddings="2048"), "config.json.*max_position"),
    ("generation_config.json", lambda _: b"", "generation_config.json is not a JSON object"),
    ("generation_config.json", with_keys(eos_token_id="2"), "eos_token_id"),
    ("chat_template.jinja", cut, "the chat template .* cannot be used"),
    ("chat_template.jinja", lambda _: POINTER, "the chat template .* leaves out the prompt"),
    ("chat_template.jinja", lambda data: codecs.BOM_UTF8 + data, "the chat template .* byte-order mark"),
]
FOR_QUALITY = [
    ("config.json", with_keys(max_position_embeddings=256), "a context of 256 tokens, and --tokens is 300"),
    ("text.txt", lambda _: None, "No such file.*text.txt"),
    ("text.txt", lambda _: b"", "text.txt must have over 300 tokens"),
    *[("text.txt", lambda _, e=e: TEXT.encode(e), "text.txt must be text in UTF-8") for e in ("cp1252", "utf-16")],
    ("text.txt", lambda _: TEXT.replace("é", "e").encode("utf-16-le"), "text.txt must be text in UTF-8"),
]
CASES = [(example, *case) for case in FOR_BOTH + FOR_THE_EXAMPLE]
CASES += [(quality, *case) for case in FOR_BOTH + FOR_QUALITY]


@pytest.mark.parametrize(("program", "name", "edit", "message"), CASES)
def test_damaged_file_gets_one_line_that_names_the_cause(changed, program, name, edit, message):
    with pytest.raises(SystemExit, match=message) as raised:
        program(changed(name, edit))
    assert str(raised.value).startswith("error: ")
    assert "\n" not in str(raised.value)


def as_on_windows(data):
    return data.replace(b"\n", b"\r\n")


@pytest.mark.parametrize(
    ("name", "mark"), [("generation_config.json", codecs.BOM_UTF8), ("config.json", b""), ("chat_template.jinja", b"")]
)
def test_example_answers_the_same_from_a_file_saved_on_windows(clean, changed, capsys, name, mark):
    answers = []
    for folder in (clean, changed(name, lambda data: mark + as_on_windows(data))):
        example(folder)
        answers.append(capsys.readouterr().out.splitlines()[:-1])
    assert answers[0] == answers[1]


def test_quality_reads_the_same_text_from_a_file_saved_on_windows(changed):
    folder = changed("text.txt", lambda data: codecs.BOM_UTF8 + as_on_windows(data))
    assert texts.read(str(folder / "text.txt")) == TEXT
