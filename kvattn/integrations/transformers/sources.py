"""Where a call's keys and values are: in their layer's pages, or in tensors that the model holds."""

import math
from typing import NamedTuple

import torch

from kvattn.integrations.transformers.cache import Enabled, PagedLayer, Shared, Update
from kvattn.integrations.transformers.mask import Mask, Pattern
from kvattn.integrations.transformers.stand_in import resolve, source_of


class Source(NamedTuple):
    key: torch.Tensor  # [batch, heads, columns, dim]: the last columns of `real`, or all of them
    value: torch.Tensor
    real: torch.Tensor  # as in `Mask`
    layer: PagedLayer | None  # None if the keys need no pages
    stores: bool = True  # False if an earlier layer has, whose cache this one shares


def find(
    key: torch.Tensor, value: torch.Tensor, mask: Mask, pattern: Pattern, options: Enabled, needs_pages: bool
) -> Source:
    if isinstance(update := source_of(key, value), Update) and _is_in_pages(update, mask, pattern):
        return Source(update.new[0], update.new[1], mask.real, update.layer, update.layer.pending is update)
    key, value, real = _copied(key, value, mask, pattern)
    if not (pattern.causal and real.shape == mask.real.shape):
        options = options._replace(summary=None)
    if options == Enabled() and not needs_pages:
        return Source(key, value, real, None)
    # These pages last for one call. A step's layers still share a table and a plan.
    if (name := (real.shape[1], pattern.chunk, options)) not in mask.scratch:
        mask.scratch[name] = Shared(*options)
    return Source(key, value, real, PagedLayer(mask.scratch[name]))


def _is_in_pages(update: Update, mask: Mask, pattern: Pattern) -> bool:
    """Whether attention over the layer's pages is attention over what the update returned."""
    if update.made is not None or not update.is_paged or not pattern.causal or mask.real.shape[1] != update.end:
        return False
    kept = update.layer.sliding_window  # Moshi's window is in its cache alone, which only transformers' layer imitates
    return kept is None or (pattern.window or pattern.chunk or math.inf) <= kept


def _copied(key: torch.Tensor, value: torch.Tensor, mask: Mask, pattern: Pattern) -> tuple[torch.Tensor, ...]:
    key, value = resolve((key, value))
    real = mask.last(columns := key.shape[2])
    if pattern.chunk and real.shape != mask.real.shape:
        # The cache has dropped keys. Blanks, which no row sees, put the chunks' edges back where they were.
        blanks = torch.arange(pattern.chunk) < mask.real[:, :-columns].sum(1, keepdim=True) % pattern.chunk
        real = torch.cat([blanks, real], 1)
        key, value = (torch.nn.functional.pad(x, (0, 0, pattern.chunk, 0)) for x in (key, value))
    return key, value, real
