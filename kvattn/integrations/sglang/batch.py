"""What a `ForwardBatch` says about a step, in kvattn's terms."""

from itertools import accumulate

import torch
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.utils import is_cpu


def generates(batch: ForwardBatch) -> bool:
    """Whether the step holds no prompt, and so is of a kind that graphs replay."""
    return bool(batch.forward_mode.is_decode() or batch.forward_mode.is_target_verify())


def query_lens(batch: ForwardBatch) -> list[int]:
    mode, requests = batch.forward_mode, len(batch.seq_lens)
    if mode.is_decode():
        return [1] * requests
    if mode.is_target_verify():
        return [batch.spec_info.draft_token_num] * requests
    lens = list(batch.extend_seq_lens_cpu)
    return lens + [0] * (requests - len(lens))


def starts(lens: list[int]) -> list[int]:
    return [0, *accumulate(lens)]


def kv_lens(batch: ForwardBatch) -> tuple[torch.Tensor, int]:
    """On the device, and the longest. SGLang counts a step's new tokens, unless they are drafts."""
    longest = int(batch.seq_lens_cpu.max())
    if batch.forward_mode.is_target_verify():
        return batch.seq_lens + batch.spec_info.draft_token_num, longest + batch.spec_info.draft_token_num
    return batch.seq_lens, longest


def image_spans(batch: ForwardBatch) -> list[list[tuple[int, int]]] | None:
    """Each request's images that have a token in this step, or None if there are none."""
    if not batch.forward_mode.is_extend_without_speculative() or not batch.contains_image_inputs():
        return None
    spans: list[list[tuple[int, int]]] = [[] for _ in range(len(batch.seq_lens))]
    for own, inputs, cached in zip(spans, batch.mm_inputs, batch.extend_prefix_lens_cpu, strict=False):
        images = [item for item in inputs.mm_items if item.is_image()] if inputs else []
        own += sorted((first, last + 1) for image in images for first, last in image.offsets if last >= cached)
    return spans if any(spans) else None


def draft_parents(batch: ForwardBatch) -> torch.Tensor:
    drafts = batch.spec_info
    return parents(drafts.custom_mask, batch.seq_lens, drafts.draft_token_num, covers_cached=not is_cpu())


def parents(mask: torch.Tensor, cached: torch.Tensor, drafts: int, covers_cached: bool) -> torch.Tensor:
    """Each draft's parent, `[requests * drafts]`, with no wait for the device.

    `mask` is flat. For each request it has a row for each draft, which marks that draft and its ancestors, after a
    column for each cached token if `covers_cached`. It lacks the requests that pad a graph, and any tree serves those.
    """
    if not len(mask):  # an idle worker's
        return cached.new_full((len(cached) * drafts,), -1)
    order = torch.arange(drafts, device=mask.device)
    skipped = (cached if covers_cached else torch.zeros_like(cached)).long()[:, None, None]
    width = skipped + drafts
    cells = (width.cumsum(0) - width) * drafts + order[:, None] * width + skipped + order  # [requests, drafts, drafts]
    ancestors = mask[cells.clamp_(max=len(mask) - 1)].bool() & (order < order[:, None])
    return torch.where(ancestors, order, -1).amax(-1).flatten()
