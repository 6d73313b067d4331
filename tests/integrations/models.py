"""Small models with random weights, one for each attention feature, and SmolLM2."""

import inspect
from pathlib import Path

import huggingface_hub
import torch
import transformers
from transformers.masking_utils import eager_mask

from kvattn import AttentionBackend, AttentionSpec

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 256
WINDOW = 24

_SHAPE = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 4}
_DECODER = {**_SHAPE, "intermediate_size": 128, "num_key_value_heads": 2, "max_position_embeddings": 1024}
_MIXED = {**_DECODER, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
CONFIGS = {
    "llama": _DECODER,
    "mistral": {**_DECODER, "sliding_window": WINDOW},
    "gemma2": {
        **_MIXED,
        "head_dim": 64,
        "attn_logit_softcapping": 2.0,
        "query_pre_attn_scalar": 48,
        "hidden_act": "gelu_pytorch_tanh",
    },
    "granite_swa": {**_MIXED, "attention_multiplier": 0.2},  # sinks
    "bloom": _SHAPE,  # ALiBi
    "gpt2": _SHAPE,
    "lfm2": {**_DECODER, "layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128},
    "gemma4_text": {  # its last two layers read the caches of the first two
        **_MIXED,
        "num_hidden_layers": 4,
        "layer_types": 2 * _MIXED["layer_types"],
        "num_kv_shared_layers": 2,
        "head_dim": 32,
        "global_head_dim": 64,
        "hidden_size_per_layer_input": 16,
        "vocab_size_per_layer_input": VOCABULARY,
    },
}


def build(kind, seed=0, **overrides):
    """Weights are large enough that attention is peaked, so that a wrong key changes the answer."""
    special = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None, "tie_word_embeddings": kind != "llama"}
    arguments = {"vocab_size": VOCABULARY, "initializer_range": 0.12, **special, **CONFIGS.get(kind, _DECODER)}
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **arguments | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.data = torch.normal(2, 1, weight.shape).bfloat16().float()  # as SGLang keeps them
    return model.eval()


def round_like(kv_format, model):
    """Give the model eager attention over keys and values that have been through a cache of this format."""

    def rounding(module, q, k, v, *others, **options):
        spec = AttentionSpec(k.shape[1], k.shape[1], k.shape[3], k.dtype, kv_format=kv_format)
        slots = range(len(k) * k.shape[2])
        backend = AttentionBackend(spec, num_layers=1, num_pages=len(slots), page_size=1, device=k.device)
        backend.write(0, *(x.transpose(1, 2).flatten(0, 1) for x in (k, v)), slot_mapping=slots)
        k, v = (x.unflatten(0, (len(k), -1)).transpose(1, 2) for x in backend.cache.read(0, slots))
        return inspect.getmodule(module).eager_attention_forward(module, q, k, v, *others, **options)

    transformers.AttentionInterface.register(kv_format, rounding)
    transformers.AttentionMaskInterface.register(kv_format, eager_mask)
    model.set_attn_implementation(kv_format)


def gemma3_with_images():
    """An image is four tokens of id 299, which see each other."""
    text = {**CONFIGS["gemma2"], "vocab_size": 300, "attn_logit_softcapping": None, "initializer_range": 0.12}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision |= {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=299
    )
    torch.manual_seed(0)
    return transformers.Gemma3ForConditionalGeneration._from_config(config, attn_implementation="eager").eval()


def cast_weights(model, dtype):
    """`model.to(dtype)` would also round the rotary frequencies, and so make another model."""
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]


@torch.no_grad()
def logprobs(model, prompt, answer):
    """`[len(answer), vocabulary]`: what the model makes of each place in the answer, from one pass with no cache."""
    tokens = torch.tensor([[*prompt, *answer]], device=model.device)
    return model(tokens, use_cache=False).logits[0, len(prompt) - 1 : -1].float().log_softmax(-1).cpu()


def downloaded(name):
    """A checkpoint's folder, all from one commit. Given its name, an engine would ask the hub for "main" many times."""
    commit = Path(huggingface_hub.hf_hub_download(name, "config.json")).parent.name
    files = ["*.json", "*.txt", "*.jinja", "model.safetensors"]
    return huggingface_hub.snapshot_download(name, revision=commit, allow_patterns=files)
