"""`VLLM_BATCH_INVARIANT`. vLLM cuts a prompt wherever the batch has room, so no bit may depend on the cuts.

kvattn promises a request's bits whatever its neighbours are. So each token, of a prompt too, is made a request.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata

from kvattn import AttentionBackend
from kvattn.integrations.vllm.steps import KvattnMetadata, LayerCall, Tokens, most_decode_tokens

_MIN_TURN = 256  # tokens: enough to fill a GPU


class InvariantPlanner:
    def __init__(self, backends: Iterable[AttentionBackend], config: VllmConfig, max_kv_len: int) -> None:
        self._turn = turn = max(most_decode_tokens(config), _MIN_TURN)
        self._plans = {backend: backend.static_plan(turn, turn, max_kv_len, max_query_len=1) for backend in backends}

    def plan(self, step: CommonAttentionMetadata) -> KvattnMetadata:
        if not step.causal and any(backend.spec.window for backend in self._plans):
            raise ValueError("under VLLM_BATCH_INVARIANT, kvattn cannot serve a window that reaches both ways")
        tokens = Tokens.of(step)
        first = tokens.metadata(slice(self._turn))
        if step.num_actual_tokens > self._turn:
            return _InTurns(self._plans, first, tokens, self._turn)
        return KvattnMetadata({backend: backend.plan(first, out=plan) for backend, plan in self._plans.items()}, first)


@dataclass
class _InTurns(KvattnMetadata):
    """A plan has scratch for every request, which for a whole prompt would take gigabytes. So they share one."""

    tokens: Tokens
    turn: int

    def attend(self, call: LayerCall) -> None:
        starts = range(0, len(self.tokens.request), self.turn)
        for start in starts:
            call.backend.plan(self.tokens.metadata(slice(start, start + self.turn)), out=self.plans[call.backend])
            rows = slice(start, None if start == starts[-1] else start + self.turn)  # the last fills any padding
            super().attend(call._replace(q=call.q[rows], out=call.out[rows]))
