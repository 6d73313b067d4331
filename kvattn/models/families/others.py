"""The `model_type`s that have no entry: those that we refuse, and those that wrap another."""

from kvattn.models.family import HEADS, KV_HEADS, LAYERS, POSITIONS, Keys


def _by_name(groups: dict[str, str]) -> dict[str, str]:
    return {name: group for group, names in groups.items() for name in names.split()}


# What each family has that a spec cannot describe.
REFUSED = _by_name({
    "latent attention with rows of over 1,024 channels": "dots3_note_text",
    "attention over compressed keys": "deepseek_v4",
    "attention over keys that an indexer picks": "qwen4_text qwen4_exp_text qwen4_moe_text",
    "a learned bias on its scores": "cpmant doge inkling_text inkling2_text inkling2_loop_text xlnet",
    "query heads that take turns over the KV heads": "jetmoe",
    "hashed or chunked attention": "reformer",
    "several stacks of layers": "bart bigbird_pegasus blenderbot blenderbot-small blt marian mbart musicgen "
        "musicgen_melody mvp pegasus plbart prophetnet trocr whisper",
    "attention over another model's cache": "gemma4_assistant gemma4_unified_assistant",
    "a recurrence in place of attention": "falcon_mamba mamba mamba2 rwkv xlstm",
})  # fmt: skip

# Checkpoints that bring their own copy of another family's code.
ALIASES = {"kimi_k2": "deepseek_v3"}

# The family of a multimodal model's `text_config`, where that has no `model_type` of its own.
WRAPPERS = _by_name({
    "apertus1p5_text": "apertus1p5",
    "aria_text": "aria",
    "cohere2": "aya_vision cohere2_vision",
    "opt": "blip-2 instructblip instructblipvideo",
    "cohere_compass_text": "cohere_compass",
    "llama": "deepseek_vl deepseek_vl_hybrid idefics3 janus llava llava_next llava_next_video perception_lm smolvlm "
        "video_llava vipllava glmasr omniasr voxtral",
    "dots3_note_text": "dots3_note",
    "emu3_text_model": "emu3",
    "exaone4": "exaone4_5",
    "qwen2": "fast_vlm got_ocr2 internvl llava_onevision ovis2 pp_chart2table video_llama_3 "
        "audioflamingo3 musicflamingo qwen2_audio vibevoice vibevoice_asr",
    "bart": "florence2",
    "bert": "grounding-dino mm-grounding-dino vision-text-dual-encoder",
    "granite": "granite_speech granite_speech_plus",
    "persimmon": "fuyu",
    "gemma3_text": "gemma3 shieldgemma2",
    "gemma3n_text": "gemma3n",
    "gemma4_text": "gemma4",
    "gemma4_unified_text": "gemma4_unified",
    "hyperclovax": "hyperclovax_vision_v2",
    "mistral": "idefics2 mistral3",
    "inkling2_text": "inkling2",
    "inkling2_loop_text": "inkling2_loop",
    "inkling_text": "inkling_mm_model",
    "deepseek_v3": "kimi_k25",
    "lfm2": "lfm2_vl",
    "lfm3": "lfm3_vl",
    "qwen3": "lighton_ocr llava_onevision1_5 moss_transcribe_diarize ovis2_5 qianfan_ocr fun_asr_nano qwen3_asr",
    "llama4_text": "llama4",
    "qwen3_5_text": "jev minicpm_ocr minicpmv4_6 minicpmv4_7 qwen3_5",
    "minimax_m3_vl_text": "minimax_m3_vl",
    "mllama_text_model": "mllama",
    "nemotron_h": "nemo_speechlm nemotron_h_omni",
    "gemma": "paligemma",
    "qwen3_5_moe_text": "qwen3_5_moe",
    "qwen4_text": "qwen4",
    "qwen4_exp_text": "qwen4_exp",
    "qwen4_moe_text": "qwen4_moe",
})  # fmt: skip

# What a few of them put in their `text_config`, where that is silent.
TEXT_DEFAULTS: dict[str, Keys] = {
    "glmasr": {LAYERS: 28, "hidden_size": 2048, HEADS: 16, KV_HEADS: 4, POSITIONS: 8192,
        "rope_parameters": {"rope_theta": 1e4}},
    "paligemma": {"use_bidirectional_attention": True},
    "voxtral": {LAYERS: 30, "hidden_size": 3072, KV_HEADS: 8, POSITIONS: 131072, "head_dim": 128, "rope_theta": 1e8},
}  # fmt: skip
