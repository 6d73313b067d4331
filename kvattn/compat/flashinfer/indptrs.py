"""Reads the requests that a wrapper is asked to plan. As in FlashInfer, this waits for lengths on the device."""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvattn.common import checks
from kvattn.ops import arguments
from kvattn.planning import arrays
from kvattn.planning.step import Lengths

Tensor = torch.Tensor


class KeyLists(NamedTuple):
    """Where each request's keys are."""

    lens: NDArray[np.int64]
    starts: NDArray[np.int64]  # [requests + 1]: in `pages`, or in unpaged keys
    needed: int  # the fewest pages, or unpaged keys, that hold all that the host saw in use
    pages: Tensor | None = None  # int32, on the device
    last_page_lens: NDArray[np.int64] | None = None


def read_paged(named: dict[str, Tensor], page_size: int, device: torch.device) -> KeyLists:
    """`named` holds an indptr, the page ids and the last pages' lengths, in that order."""
    names, (indptr, indices, last_page_len) = list(named), named.values()
    checks.integer("page_size", page_size, 1, checks.MAX_CONTEXT)
    last = arguments.on_host(names[2], last_page_len, ("requests",))
    starts = arguments.on_host(names[0], indptr, (len(last) + 1,))
    pages = arrays.read(names[1], indices, ("pages",), device)
    counts = arguments.boundaries(names[0], starts, pages.shape[0], from_zero=False)
    arguments.within(names[2], last[counts > 0], 0, page_size)
    lens = np.where(counts > 0, (counts - 1) * page_size + last, 0)
    return _listed(names[1], lens, starts, pages, device)._replace(last_page_lens=last)


def read_counted(
    kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor, page_size: int, device: torch.device
) -> KeyLists:
    """Lists of pages that come with whole lengths. A request may list more pages than it fills."""
    lens = arguments.on_host("kv_len_arr", kv_len_arr, ("requests",))
    starts = arguments.on_host("kv_indptr", kv_indptr, (len(lens) + 1,))
    pages = arrays.read("kv_indices", kv_indices, ("pages",), device)
    room = arguments.boundaries("kv_indptr", starts, pages.shape[0], from_zero=False) * page_size
    if (bad := (lens < 0) | (lens > room)).any():
        index = int(bad.argmax())
        raise ValueError(f"kv_len_arr[{index}] must be from 0 to what its pages hold, {room[index]}, got {lens[index]}")
    return _listed("kv_indices", lens, starts, pages, device)


def read_table(block_tables: Tensor, seq_lens: Tensor, page_size: int, device: torch.device) -> KeyLists:
    """A block table, as the lists of its entries that are in use."""
    lens = arguments.on_host("seq_lens", seq_lens, ("requests",))
    table = arguments.on_host("block_tables", block_tables, (len(lens), "pages"))
    arguments.within("seq_lens", lens, 0, table.shape[1] * page_size)
    counts = -(-lens // page_size)
    used = table[np.arange(table.shape[1]) < counts[:, None]]
    return _listed("block_tables", lens, np.cumsum([0, *counts]), arrays.Array(used, None, used.shape), device)


def _listed(name: str, lens: NDArray[Any], starts: NDArray[Any], pages: arrays.Array, device: torch.device) -> KeyLists:
    needed = 0
    if pages.host is not None:
        used = pages.host[starts[0] : starts[-1]]
        arguments.within(name, used, 0, None)
        needed = int(used.max(initial=-1)) + 1
    return KeyLists(lens, starts, needed, pages.on(device, torch.int32)[: max(starts[-1], 1)])


def read_ragged(kv_indptr: Tensor) -> KeyLists:
    starts = arguments.on_host("kv_indptr", kv_indptr, ("requests + 1",))
    return KeyLists(
        arguments.boundaries("kv_indptr", starts, checks.MAX_PAGES, from_zero=False), starts, int(starts[-1])
    )


def read_lengths(qo_indptr: Tensor | NDArray[Any], keys: KeyLists, name: str = "qo_indptr") -> Lengths:
    requests = checks.integer("the number of requests", len(keys.lens), 0, checks.MAX_REQUESTS)
    starts = arguments.on_host(name, qo_indptr, (requests + 1,))
    arguments.boundaries(name, starts, checks.MAX_TOKENS)
    arguments.within("each request's number of keys", keys.lens, 0, checks.MAX_CONTEXT)
    return Lengths.of(starts, keys.lens)


def check_hints(
    lengths: Lengths,
    seq_lens: Tensor | None,
    seq_lens_q: Tensor | None = None,
    max_token_per_sequence: int | None = None,
    max_sequence_kv: int | None = None,
    uniform_q_len: int | None = None,
) -> None:
    """These repeat what the indptrs say, so they must agree with them."""
    for name, given, actual in (("seq_lens", seq_lens, lengths.kv_lens), ("seq_lens_q", seq_lens_q, lengths.q_lens)):
        if given is not None:
            checks.instance(name, given, Tensor)
            stated = arguments.on_host(name, given.cpu().flatten().long(), actual.shape)
            if (wrong := (stated != actual) & (actual > 0)).any():  # a padding request's length may be anything
                index = int(wrong.argmax())
                raise ValueError(f"{name}[{index}] must be {actual[index]}, as the indptrs say, got {stated[index]}")
    if max_token_per_sequence is not None:
        checks.integer("max_token_per_sequence", max_token_per_sequence, int(lengths.q_lens.max(initial=0)))
    if max_sequence_kv is not None:
        checks.integer("max_sequence_kv", max_sequence_kv, int(lengths.kv_lens.max(initial=0)))
    if uniform_q_len and (lengths.q_lens[lengths.q_lens > 0] != uniform_q_len).any():
        raise ValueError(f"uniform_q_len is {uniform_q_len}, got queries of {sorted(set(lengths.q_lens.tolist()))}")


def mask_rows(lengths: Lengths) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """In a packed mask: the byte at which each request starts, and the bit at which each of its rows does."""
    byte_starts = np.cumsum([0, *((lengths.q_lens * lengths.kv_lens + 7) // 8)])
    request = np.repeat(np.arange(len(lengths.q_lens)), lengths.q_lens)
    row = np.arange(len(request)) - lengths.query_start[request]
    return byte_starts, 8 * byte_starts[request] + row * lengths.kv_lens[request]


def upload(values: NDArray[Any], device: torch.device, dtype: torch.dtype) -> Tensor:
    return arrays.Array(values, None, values.shape).on(device, dtype)
