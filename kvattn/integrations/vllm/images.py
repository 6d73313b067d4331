"""The tokens of an image, which in models such as Gemma 3 attend to each other both ways."""

from vllm.config import VllmConfig
from vllm.v1.attention.backend import CommonAttentionMetadata

from kvattn import AttentionSpec
from kvattn.integrations.vllm.steps import cached_lens


def apply_to(spec: AttentionSpec, config: VllmConfig) -> bool:
    """Gemma 4's full layers stay causal. vLLM tells only its own backends so, by editing their metadata."""
    model = config.model_config
    windowed_only = getattr(model.hf_text_config, "use_bidirectional_attention", None) == "vision"
    return bool(model.is_mm_prefix_lm) and not (windowed_only and spec.window is None)


def spans(step: CommonAttentionMetadata) -> list[list[list[int]]] | None:
    """Each request's spans that have two of its new tokens, if any has. So no step that replays a graph has one."""
    if step.max_query_len == 1 or not any((ranges := step.mm_req_doc_ranges or {}).values()):
        return None
    lengths = zip(cached_lens(step).tolist(), step.seq_lens_cpu_upper_bound.tolist(), strict=False)
    found = [
        [[first, last + 1] for first, last in ranges.get(row, ()) if max(first, cached) < min(last, length - 1)]
        for row, (cached, length) in enumerate(lengths)
    ]
    return found if any(found) else None
