"""Gathers the keys and values that a sparse decode step reads from an unpaged cache."""

from collections.abc import MutableMapping

import torch

from kvattn.common import checks
from kvattn.ops import route

Tensor = torch.Tensor

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@route.eager
def fused_summary_decode_gather(
    key: Tensor,
    value: Tensor,
    selected: Tensor,
    *,
    raw_block_size: int,
    local_window_tokens: int,
    local_alignment_tokens: int | None,
    workspace: MutableMapping[str, Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Gather selected blocks and a local window into tensors of a fixed width, for SDPA. The arguments are KSA's.

    `key` and `value` are `[batch, heads, length, dim]`, with any strides. `selected` is `[batch, 1, blocks]`,
    with -1 for none. The window starts `local_window_tokens` before the end, rounded down to a multiple
    of `local_alignment_tokens` (if None, of `raw_block_size`).

    Returns contiguous `(key, value, mask)`. The columns are the selected blocks' tokens, then the window's,
    and `mask`, bool `[batch, 1, 1, width]`, marks those that exist. The others hold the last token.
    **A token that is selected twice, or is selected and also in the window, is live each time**, and SDPA will
    count it each time. The results live in `workspace`, and the next call with the same shapes overwrites them.
    So do `candidates` (each column's token, or `length`) and `safe` (the token that it holds).
    """
    _check(key, value, selected)
    checks.instance("workspace", workspace, MutableMapping)
    block = checks.integer("raw_block_size", raw_block_size, 1, checks.MAX_CONTEXT)
    window = checks.integer("local_window_tokens", local_window_tokens, 1, checks.MAX_CONTEXT)
    alignment = block if local_alignment_tokens is None else local_alignment_tokens
    if checks.integer("local_alignment_tokens", alignment, 1, checks.MAX_CONTEXT) % block:
        raise ValueError(f"local_alignment_tokens must be a multiple of raw_block_size ({block}), got {alignment}")

    batch, heads, length, dim = key.shape
    width = checks.integer("the width", selected.shape[2] * block + window + int(alignment) - 1, 1, checks.MAX_CONTEXT)
    start = int(max(length - window, 0) // alignment * alignment)
    gathered = [_reuse(workspace, name, (batch, heads, width, dim), key.dtype, key) for name in ("key", "value")]
    mask = _reuse(workspace, "mask", (batch, 1, 1, width), torch.bool, key)
    candidates, safe = (_reuse(workspace, name, (batch, width), torch.int64, key) for name in ("candidates", "safe"))
    bits = _BITS[key.element_size()]
    sources, targets = (key.view(bits), value.view(bits)), (gathered[0].view(bits), gathered[1].view(bits))

    if (gpu := route.gpu_for(key.device)) is None:
        _find_tokens(selected, block, start, length, candidates)
        torch.clamp(candidates, max=length - 1, out=safe)
        torch.lt(candidates[:, None, None], length, out=mask)
        for source, target in zip(sources, targets, strict=True):
            torch.gather(source, 2, safe[:, None, :, None].expand_as(target), out=target)
    else:
        from kvattn.kernels.standalone.gather import Columns, gather

        gather(gpu, sources, targets, selected, block, start, Columns(mask.view(torch.uint8), candidates, safe, width))
    return gathered[0], gathered[1], mask


def _check(key: Tensor, value: Tensor, selected: Tensor) -> None:
    checks.instance("key", key, Tensor)
    checks.instance("value", value, Tensor)
    checks.tensor("key", key, ("batch", "heads", "length", "dim"), (*checks.FLOATS, *checks.FP8, torch.float64), None)
    if value.dtype != key.dtype:
        raise ValueError(f"value must have key's dtype, {key.dtype}, got {value.dtype}")
    checks.tensor("value", value, key.shape, (key.dtype,), key.device)
    if 0 in key.shape[1:]:
        raise ValueError(f"key must have heads, tokens and channels, got shape {list(key.shape)}")
    checks.tensor("selected", selected, (key.shape[0], 1, "blocks"), checks.INTEGERS, key.device)


def _reuse(
    workspace: MutableMapping[str, Tensor], name: str, shape: tuple[int, ...], dtype: torch.dtype, like: Tensor
) -> Tensor:
    held = workspace.get(name)
    if held is None or (held.shape, held.dtype, held.device) != (shape, dtype, like.device) or not held.is_contiguous():
        held = workspace[name] = route.lasting(lambda: like.new_empty(shape, dtype=dtype), like.device)
    return held


def _find_tokens(selected: Tensor, block: int, start: int, length: int, candidates: Tensor) -> None:
    blocks = selected[:, 0, :, None].long()
    first = blocks.where(blocks >= 0, length).clamp(max=length) * block
    chosen = selected.shape[2] * block
    candidates[:, :chosen] = (first + torch.arange(block, device=blocks.device)).flatten(1)
    candidates[:, chosen:] = torch.arange(start, start + candidates.shape[1] - chosen, device=blocks.device)
    candidates.clamp_(max=length)
