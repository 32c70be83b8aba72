"""Checks a LoRA adapter that a worker has yet to read. It would do so in a step, where any error ends the engine."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from vllm.config import VllmConfig
from vllm.lora.peft_helper import PEFTHelper
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from vllm_ascend_cache.upstream import compat, our_config
from vllm_ascend_cache.upstream_fixes.requests.refusal import Refusal


def check(adapter: LoRARequest, config: VllmConfig) -> None:
    """The HTTP server loads an adapter before any request may name it. `LLM` does not."""
    is_loaded = our_config.weight_versions(config).loaded_adapter(adapter.lora_int_id) is not None
    if (is_loaded and not adapter.load_inplace) or compat.is_tensorized(adapter):
        return
    try:
        directory = Path(get_adapter_absolute_path(adapter.lora_path))
        PEFTHelper.from_local_dir(str(directory), None).validate_legal(config.lora_config)
        if not any((directory / f"adapter_model.{suffix}").is_file() for suffix in ("bin", "pt")):
            safe_open(directory / "adapter_model.safetensors", "pt")
    except (OSError, ValueError, TypeError, SafetensorError) as error:
        raise Refusal.of("lora_request", f"cannot be loaded from {adapter.lora_path!r}: {error}") from None
