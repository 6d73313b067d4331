"""FlashInfer's paged cache: its layouts, its page lists, and appending to it."""

import torch

from kvattn.cache.paged import Layer
from kvattn.common import checks
from kvattn.ops import arguments, cache, route

Tensor = torch.Tensor
PagedCache = Tensor | tuple[Tensor, Tensor]


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Each request's number of keys."""
    checks.tensor("kv_last_page_len", kv_last_page_len, ("requests",), checks.INTEGERS, None)
    checks.tensor("kv_indptr", kv_indptr, (len(kv_last_page_len) + 1,), checks.INTEGERS, kv_last_page_len.device)
    return (kv_indptr.diff() - 1).clamp(min=0) * checks.integer("page_size", page_size) + kv_last_page_len


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The request and the position of each of `nnz` new tokens, as int32. `seq_lens` counts the new tokens too.

    A token past `append_indptr[-1]` gets request -1, which `append_paged_kv_cache` skips.
    """
    checks.tensor("seq_lens", seq_lens, ("requests",), checks.INTEGERS, None)
    checks.tensor("append_indptr", append_indptr, (len(seq_lens) + 1,), checks.INTEGERS, seq_lens.device)
    count = checks.integer("nnz", int(nnz) if isinstance(nnz, Tensor) else nnz, 0)
    for name, given in (("batch_indices", batch_indices), ("positions", positions)):
        if given is not None:
            checks.tensor(name, given, (count,), (torch.int32,), seq_lens.device)
    requests, places = number_tokens(append_indptr, seq_lens - append_indptr.diff(), count)
    return (
        requests.int() if batch_indices is None else batch_indices.copy_(requests),
        places.int() if positions is None else positions.copy_(places),
    )


def number_tokens(starts: Tensor, first_positions: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each token's request and position; -1 and 0 for one that is in no request."""
    token = torch.arange(tokens, device=starts.device)
    request = torch.searchsorted(starts.contiguous(), token, right=True) - 1
    request = request.where(request < len(first_positions), -1)
    shifts = torch.nn.functional.pad(first_positions - starts[:-1], (0, 1))
    return request, (token + shifts[request]).where(request >= 0, 0)


@route.eager
def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: PagedCache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Store each token of `[tokens, heads, dim]` at its position in its request's pages.

    A token whose request is negative is skipped. On a GPU, so is one whose position its request's pages lack.
    """
    arguments.one_of("kv_layout", kv_layout, ("NHD", "HND"))
    keys, values = unpack(paged_kv_cache, kv_layout)
    named = {"append_key": append_key, "append_value": append_value, "the key cache": keys, "the value cache": values}
    _append(named, batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)


@route.eager
def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """`append_paged_kv_cache` for latents and their rotary parts: `[tokens, dim]`, into `[pages, page_size, dim]`."""
    named = {"append_ckv": append_ckv, "append_kpe": append_kpe, "ckv_cache": ckv_cache, "kpe_cache": kpe_cache}
    for name, given in named.items():
        axes = ("pages", "page_size") if name.endswith("cache") else ("tokens",)
        checks.tensor(name, given, (*axes, "dim"), checks.FLOATS + checks.FP8, None)
    as_heads = {f"{name}, as one head,": given.unsqueeze(-2) for name, given in named.items()}
    _append(as_heads, batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)


def _append(
    named: dict[str, Tensor],
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """`named` holds new keys, new values and their two caches, in that order."""
    cache.check_entries(named, None)
    append_key, append_value, keys, values = named.values()
    checks.tensor("kv_last_page_len", kv_last_page_len, ("requests",), checks.INTEGERS, None)
    count, tokens, device = kv_last_page_len.shape[0], append_key.shape[0], keys.device
    pages = arguments.integers("kv_indices", kv_indices, ("pages",), device)
    starts = arguments.integers("kv_indptr", kv_indptr, (count + 1,), device, 0, pages.shape[0])
    requests = arguments.integers("batch_indices", batch_indices, (tokens,), device, high=count - 1)
    places = arguments.integers("positions", positions, (tokens,), device)
    layer, gpu = Layer.of(keys, values), route.gpu_for(device)

    if gpu is None or device.type == "cpu":
        slots = _find_slots(requests, places, starts, pages, keys.shape[1])
        if device.type == "cpu" and (lost := (requests >= 0) & ((slots < 0) | (slots >= keys.shape[:2].numel()))).any():
            token = int(lost.nonzero()[0])
            raise ValueError(f"positions[{token}] must be in a page that its request has, got {int(places[token])}")
    if gpu is None:
        cache.store_in_torch((append_key, append_value), layer, slots, None)
    else:
        from kvattn.kernels import write
        from kvattn.kernels.standalone import unplanned

        lists = write.PageLists(requests, starts, pages, count, pages.shape[0])
        unplanned.store(gpu, (append_key, append_value), layer, None, tokens, write.Places(None, places, lists=lists))


def unpack(paged_kv_cache: PagedCache, kv_layout: str) -> tuple[Tensor, Tensor]:
    """Keys and values as `[pages, page_size, heads, dim]`. A cache with pages of one token may lack that axis."""
    if isinstance(paged_kv_cache, (tuple, list)) and len(paged_kv_cache) == 2:
        keys, values = paged_kv_cache
    elif isinstance(paged_kv_cache, Tensor):
        if paged_kv_cache.ndim not in (4, 5) or paged_kv_cache.shape[1] != 2:
            raise ValueError(f"paged_kv_cache must have shape [pages, 2, ...], got {list(paged_kv_cache.shape)}")
        keys, values = paged_kv_cache.unbind(1)
    else:
        raise TypeError(f"paged_kv_cache must be a tensor or a pair of them, got {type(paged_kv_cache).__name__}")
    return _rows_first(keys, kv_layout), _rows_first(values, kv_layout)


def _rows_first(pages: Tensor, kv_layout: str) -> Tensor:
    checks.instance("each half of paged_kv_cache", pages, Tensor)
    if pages.ndim == 3:
        return pages[:, None]
    return pages.transpose(1, 2) if kv_layout == "HND" and pages.ndim == 4 else pages


def _find_slots(requests: Tensor, positions: Tensor, starts: Tensor, pages: Tensor, page_size: int) -> Tensor:
    """Negative where there is none."""
    known = (requests >= 0) & (requests < len(starts) - 1) & (positions >= 0)
    at = starts[requests.where(known, 0)].long() + positions // page_size
    known &= (at >= 0) & (at < starts[(requests + 1).where(known, 0)]) & (at < len(pages))
    page = torch.nn.functional.pad(pages, (0, 1), value=-1)[at.where(known, -1)]
    return page.long() * page_size + positions % page_size
