"""Layers whose indexer picks each query's keys, as DeepSeek V3.2's do. The indexer and its keys stay the model's."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import cache_utils
from transformers.cache_utils import Cache, DynamicLayer

from kvattn.integrations.transformers.cache import PagedLayer, Shared, Update, become
from kvattn.integrations.transformers.mask import Mask
from kvattn.integrations.transformers.stand_in import source_of

# Before 5.27 there is no such layer, and an indexer computes with the mask, which is refused.
_Indexed: Any = getattr(cache_utils, "DynamicCompressedLayer", type("Absent", (DynamicLayer,), {}))


def mask_of(picks: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> Mask:
    """Such a layer's mask only restates its picks, `[batch, new, count]`. Padding neither picks nor is picked."""
    real = torch.ones(key.shape[0], key.shape[2], dtype=torch.bool)
    if isinstance(update := source_of(key, value), Update) and update.is_paged:
        if (table := update.layer.shared.table).columns == update.end:  # an earlier layer has begun the step
            return Mask(table.real)
        if table.columns:
            real[:, : table.columns] = table.real
        real[:, -picks.shape[1] :] = (picks >= 0).any(2).cpu()
    return Mask(real)


def positions(picks: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """The picked columns as places in their rows, which hold no padding."""
    if real.all():
        return picks
    columns, places = real.shape[1], (real.cumsum(1) - 1).masked_fill(~real, -1)
    places = torch.nn.functional.pad(places, (0, 1), value=-1).to(picks.device, torch.int32)
    picks = picks.long().where((picks >= 0) & (picks < columns), columns)
    return places.gather(1, picks.flatten(1)).view_as(picks)


def adopt(cache: Cache, shared: Shared) -> None:
    """Only for an indexer with a key for each token. One that pools tokens keeps more state than is followed here."""
    for layer in cache.layers:
        if type(layer) is _Indexed:
            become(layer, PagedIndexedLayer(shared, layer))


class PagedIndexedLayer(PagedLayer, _Indexed):
    """The model finds its indexer's keys by this type, in `compressed_states`: tensors `[batch, tokens, dim]`."""

    record_past = False

    def __init__(self, shared: Shared, layer: DynamicLayer) -> None:
        plain = DynamicLayer()
        if layer.get_seq_length():
            plain.update(layer.keys, layer.values)
        super().__init__(shared, plain)
        self.compressed_states: dict[str, torch.Tensor] = layer.compressed_states

    def hand_back(self) -> DynamicLayer:
        own, states = _Indexed(), self.compressed_states
        vars(own).update(vars(super().hand_back()), compressed_states=states)
        become(self, own)
        return self

    def reset(self) -> None:
        super().reset()
        self.compressed_states.clear()

    def crop(self, tokens: int) -> None:
        super().crop(tokens)
        self._change(lambda keys: keys[:, : self.get_seq_length()])

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        super().batch_select_indices(indices)
        self._change(lambda keys: keys[torch.as_tensor(indices, device=keys.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        super().batch_repeat_interleave(repeats)
        self._change(lambda keys: keys.repeat_interleave(repeats, 0))

    def _change(self, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.compressed_states = {name: change(keys) for name, keys in self.compressed_states.items()}
