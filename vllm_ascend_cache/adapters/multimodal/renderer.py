"""Patches to vLLM's renderer, which has no registry of caches. Each leaves alone a configuration that is not ours."""

import json
from contextlib import nullcontext
from typing import Any

from blake3 import blake3
from vllm.multimodal.cache import BaseMultiModalProcessorCache
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.registry import MultiModalRegistry
from vllm.renderers import base
from vllm.renderers.base import BaseRenderer

from vllm_ascend_cache.adapters import compat, patches
from vllm_ascend_cache.adapters.multimodal import plan_of
from vllm_ascend_cache.adapters.multimodal.processor import ProcessorCache
from vllm_ascend_cache.adapters.patches import Function

Ids = str | list["Ids"] | None


def install() -> None:
    patches.wrap(MultiModalRegistry if compat.is_0_23() else base, "processor_cache_from_config", _choosing_ours)
    patches.wrap(BaseRenderer, "_process_multimodal", _as_one_request)
    patches.wrap(BaseRenderer, "_process_tokens", _with_exact_keys)
    patches.wrap(BaseRenderer, "_process_tokens_async", _with_exact_keys)


def _choosing_ours(factory: Function) -> Function:
    def processor_cache_from_config(*args: Any) -> BaseMultiModalProcessorCache | None:
        config = args[-1]
        plan = plan_of(config)
        return ProcessorCache(config, plan) if plan and plan.processor_bytes else factory(*args)

    return processor_cache_from_config


def _as_one_request(process: Function) -> Function:
    def process_multimodal(renderer: BaseRenderer, *args: Any, **kwargs: Any) -> object:
        cache = renderer.mm_processor_cache
        with cache.serving() if isinstance(cache, ProcessorCache) else nullcontext():
            return process(renderer, *args, **kwargs)

    return process_multimodal


def _with_exact_keys(process: Function) -> Function:
    """Works for a coroutine function too, since it only changes an argument."""

    def process_tokens(renderer: BaseRenderer, prompt: dict[str, Any], **kwargs: Any) -> object:
        if plan_of(renderer.config) and (media := prompt.get("multi_modal_data")):
            prompt = dict(prompt)
            if ids := prompt.get("multi_modal_uuids"):
                salt = prompt.get("cache_salt")
                prompt["multi_modal_uuids"] = {kind: _scoped(salt, kind, ids[kind]) for kind in ids}
            if compat.is_0_23() and isinstance(images := media.get("image"), list):
                # This line hashes an image's file, although a request's `media_io_kwargs` decide how it is decoded.
                decoded = [image.media if isinstance(image, MediaWithBytes) else image for image in images]
                prompt["multi_modal_data"] = {**media, "image": decoded}
        return process(renderer, prompt, **kwargs)

    return process_tokens


def _scoped(salt: str | None, modality: str, ids: Ids) -> Ids:
    """vLLM would take a client's id as the key itself, which another tenant could send too, or a hash could equal."""
    if isinstance(ids, str):
        return f"id-{blake3(json.dumps([salt or None, modality, ids]).encode()).hexdigest()}"
    return [_scoped(salt, modality, one) for one in ids] if isinstance(ids, list | tuple) else ids
