"""Loads a tokenizer and a model, or says in one line which file is at fault."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def load_tokenizer(name: str) -> Any:
    with _blaming("tokenizer", name):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not tokenizer.encode("hello", add_special_tokens=False):
            raise ValueError("it knows no words, as when tokenizer.json is missing")
    return tokenizer


def load_model(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    """transformers would put random weights in place of any that are missing."""
    options = {"trust_remote_code": False, "ignore_mismatched_sizes": True, "output_loading_info": True}
    with _blaming("config or weights", name):
        model, found = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, **options)
    if odd := sorted([*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])]):
        raise ValueError(f"the weights of {name} do not match its config, starting with {odd[0]}")
    return model.to(device)


def check_suits(model: Any, name: str, tokens: int, highest_id: int) -> None:
    if highest_id >= (size := model.get_input_embeddings().num_embeddings):
        raise ValueError(f"the tokenizer of {name} does not suit it: it gave {highest_id}, and vocab_size is {size}")
    if tokens > (context := getattr(model.config.get_text_config(), "max_position_embeddings", None) or tokens):
        raise ValueError(f"{name} has a context of {context} tokens, and --tokens is {tokens}: lower it")


@contextmanager
def _blaming(part: str, name: str) -> Iterator[None]:
    """On a damaged file, transformers and its libraries raise anything at all, and seldom name the file."""
    try:
        yield
    except Exception as error:
        for file in sorted(Path(name).glob("*.json")):
            try:
                {**json.loads(file.read_text(encoding="utf-8"))}
            except (ValueError, TypeError) as cause:
                raise ValueError(f"{file} is not a JSON object in plain UTF-8: {cause}") from None
        raise ValueError(f"the {part} of {name} cannot be used: {type(error).__name__}: {error}") from None
