"""The engine's options that decide KV or a processed item. tests/e2e/keys lists every other one, with its reason."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_ascend_cache.adapters.keys import model_files
from vllm_ascend_cache.upstream import compat

if TYPE_CHECKING:
    from _typeshed import DataclassInstance
    from vllm.config import LoRAConfig, ModelConfig, VllmConfig

# These are in every namespace, whatever their value.
MODEL = ("dtype", "quantization", "quantization_config", "disable_sliding_window", "model_impl")
CACHE = ("cache_dtype", "mamba_cache_dtype", "mamba_ssm_cache_dtype")
MEDIA = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "interleave_mm_strings")

# These enter a key only when they are not at their default, so that entries from before they were keyed still hit.
# A line need not have them all.
UNLESS_DEFAULT = {
    "VllmConfig": ("diffusion_config", "engram_config"),
    "ModelConfig": ("code_revision", "model_class_overrides"),
    "CacheConfig": ("kv_cache_dtype_skip_layers", "use_replayssm", "use_kda_recoverssm"),
    "AttentionConfig": ("use_non_causal",),
    "MultiModalConfig": ("allow_missing_mm_embeddings", "mm_encoder_attn_dtype"),
    "LoRAConfig": (
        *("target_modules", "enable_embedding_modules", "enable_tower_connector_lora"),
        *("enable_mixed_moe_lora_format", "enable_moe_shared_loras"),
    ),
}
# Of `additional_config`, when they are set and true.
ASCEND = (
    *("enable_kv_nz", "enable_sparse_sfa_c8", "enable_sparse_li_c8", "enable_sparse_li_c4", "hamming_sparse"),
    *("enable_sparse_sfa_turboquant", "enable_force_eplb", "quantized_all_reduce_config", "combine_quant_mode"),
    "fp8_mode",
)


def values(config: object, names: tuple[str, ...]) -> dict[str, object]:
    return {name: None if config is None else getattr(config, name) for name in names}


def unusual_for_kv(config: "VllmConfig") -> dict[str, object]:
    options = _changed(config, "VllmConfig") | _changed(config.model_config, "ModelConfig")
    options |= _changed(config.cache_config, "CacheConfig") | _changed(config.attention_config, "AttentionConfig")
    if isinstance(config.additional_config, dict):
        options |= {name: value for name, value in config.additional_config.items() if name in ASCEND and value}
    media = config.model_config.multimodal_config
    if media is None or not compat.takes_media(config.model_config):
        return options
    if media.mm_encoder_fp8_scale_path:
        options["mm_encoder_fp8_scale_path"] = model_files.fingerprints().of_file(Path(media.mm_encoder_fp8_scale_path))
    return options | _changed(media, "MultiModalConfig") | unusual_for_processor(config.model_config)


def unusual_for_processor(model: "ModelConfig") -> dict[str, object]:
    return compat.unusual_media_options(model) | ({"code_revision": model.code_revision} if model.code_revision else {})


def unusual_for_adapters(lora: "LoRAConfig", model: "ModelConfig") -> dict[str, object]:
    """They go into an adapter's block hashes, so that the base model's entries serve engines with and without LoRA."""
    options = _changed(lora, "LoRAConfig")
    if lora.target_modules:
        options["target_modules"] = sorted(set(lora.target_modules))
    return options | ({"lora_dtype": lora.lora_dtype} if lora.lora_dtype != model.dtype else {})


def _changed(config: "DataclassInstance", kind: str) -> dict[str, object]:
    fields = (field for field in dataclasses.fields(config) if field.name in UNLESS_DEFAULT[kind])
    # Each has a default that is false: None, False or empty.
    return {field.name: value for field in fields if (value := getattr(config, field.name))}
