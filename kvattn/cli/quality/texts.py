"""The tokens that a model is judged on: the user's texts, and passkeys hidden in them."""

import argparse
import inspect
import random
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

BUILT_IN = {
    "reference": lambda: "\n".join(topics[name] for name in ("execmodel", "objects", "types", "specialnames")),
    "code": lambda: inspect.getsource(argparse),
}


class Trial(NamedTuple):
    """A prompt, and tokens to decode after it. Each decode predicts the next, so the last is never fed."""

    prompt: list[int]
    decoded: list[int]
    digits: int = 0  # how many tokens at the end are a passkey's, if any


def read(name: str) -> str:
    if name in BUILT_IN and not Path(name).is_file():
        return BUILT_IN[name]()
    try:
        text = Path(name).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} must be text in UTF-8: {error}") from None
    if "\0" in text:
        raise ValueError(f"{name} must be text in UTF-8, and it has NUL bytes, as UTF-16 does")
    return text


def tokenize(tokenizer: Any, names: list[str], tokens: int) -> dict[str, list[int]]:
    """Each text's first tokens and one more, so that every prediction has a target. The keys are short names."""
    texts, distinct = {}, len({Path(name).name for name in names}) == len(names)
    for name in names:
        ids = tokenizer.encode(read(name), verbose=False)
        if len(ids) <= tokens:
            raise ValueError(f"{name} must have over {tokens} tokens, and has {len(ids)}: lower --tokens")
        texts[Path(name).name if distinct else name] = ids[: tokens + 1]
    return texts


def trials(tokenizer: Any, ids: list[int], last: int, depths: int) -> Iterator[Trial]:
    """The text itself, and then a passkey at each depth. Its question is decoded too."""
    yield Trial(ids[: -last - 1], ids[-last - 1 :])
    encode = partial(tokenizer.encode, add_special_tokens=False)
    for depth in range(depths):
        key = random.Random(depth + sum(ids)).randrange(10000, 100000)
        needle = encode(f"\n\nThe pass key is {key}. Remember it. {key} is the pass key.\n\n")
        ending = encode(f"\n\nWhat is the pass key? The pass key is {key}")
        # Only the digits are judged. Whether a space or "the" follows "is" says nothing about retrieval.
        spells = (
            count for count in range(1, len(ending)) if str(key) in tokenizer.decode(ending[-count:]).replace(" ", "")
        )
        if not (digits := next(spells, 0)):
            raise ValueError("the tokenizer cannot spell a passkey: give --depths 0")
        if (room := len(ids) - len(needle) - len(ending)) < 1:
            raise ValueError(f"a passkey and its question take {len(ids) - room} tokens: raise --tokens")
        cut = int(room * (depth + 0.5) / depths)
        yield Trial(ids[:cut] + needle + ids[cut:room], ending, digits)
