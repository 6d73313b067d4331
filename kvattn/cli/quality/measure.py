"""Compares each setting's predictions with those of exact attention."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import torch
from tqdm import tqdm

from kvattn.cli.quality.decoder import Decoder
from kvattn.cli.quality.settings import EXACT, Setting, bytes_read
from kvattn.cli.quality.texts import Trial


class Score(NamedTuple):
    """Means over one text's decoded tokens."""

    kl: float  # from exact attention's prediction, in nats
    agreement: float  # on the likeliest token
    perplexity: float


@dataclass
class Outcome:
    setting: Setting
    gain: float  # how many times fewer bytes of the cache a decode reads than exact attention does
    scores: dict[str, Score] = field(default_factory=dict)  # by text
    passkeys: list[bool] = field(default_factory=list)

    @property
    def worst_kl(self) -> float:
        """A setting that gave NaN on any text is within no bound."""
        return max(math.inf if math.isnan(score.kl) else score.kl for score in self.scores.values())

    def passkeys_lost(self, exact: "Outcome") -> int:
        return sum(theirs and not ours for theirs, ours in zip(exact.passkeys, self.passkeys, strict=True))


def measure(decoder: Decoder, settings: list[Setting], trials: dict[str, list[Trial]], tokens: int) -> list[Outcome]:
    """`settings` are in the order that `combine` gives."""
    exact_bytes = bytes_read(EXACT, decoder.layers, tokens)
    outcomes = [Outcome(setting, exact_bytes / bytes_read(setting, decoder.layers, tokens)) for setting in settings]
    every = [(name, trial) for name, some in trials.items() for trial in some]
    with tqdm(total=len(every) * len(settings), unit="run", smoothing=0, leave=False, disable=None) as bar:
        for name, trial in every:
            bar.set_description(f"{name}{', a passkey' * bool(trial.digits)}")
            for outcome, (predicted, exact) in zip(outcomes, _predict(decoder, settings, trial), strict=True):
                if trial.digits:
                    guess = predicted[-trial.digits :].argmax(-1).tolist()
                    outcome.passkeys.append(guess == trial.decoded[-trial.digits :])
                else:
                    outcome.scores[name] = score(predicted, exact, trial.decoded[1:])
                bar.update()
    return outcomes


def _predict(decoder: Decoder, settings: list[Setting], trial: Trial) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each setting's log-probabilities, with exact attention's. Raises if a setting did not reach the model."""
    dense: dict[str, torch.Tensor] = {}
    for format, alike in groupby(settings, lambda setting: setting.format):
        prompt = decoder.prefill(trial.prompt, format)
        for setting in alike:
            predicted = decoder.decode(prompt, trial.decoded[:-1], setting)
            dense.setdefault(format, predicted)
            if (exact := dense[EXACT.format]).isnan().any():
                raise ValueError("exact attention gives NaN: try a wider --dtype")
            if setting != EXACT and torch.equal(predicted, dense[format] if setting.budget else exact):
                raise ValueError(f"{setting.label} changed no bit of a prediction, so it tests nothing")
            yield predicted, exact


def score(predicted: torch.Tensor, exact: torch.Tensor, targets: list[int]) -> Score:
    """Both are log-probabilities. A token that exact attention rules out adds nothing to the KL."""
    kl = (exact.exp() * (exact - predicted)).where(exact != -math.inf, 0).sum(-1).mean().clamp(min=0)
    agreement = (predicted.argmax(-1) == exact.argmax(-1)).float().mean()
    loss = torch.nn.functional.nll_loss(predicted, torch.tensor(targets, device=predicted.device))
    return Score(float(kl), float(agreement), float(loss.exp()))


def cheapest(outcomes: list[Outcome], max_kl: float) -> Outcome:
    """Of those within `max_kl` on every text, that lose no passkey. The first, which is exact, always is."""
    safe = (each for each in outcomes if each.worst_kl <= max_kl and not each.passkeys_lost(outcomes[0]))
    return max(safe, key=lambda outcome: outcome.gain)
