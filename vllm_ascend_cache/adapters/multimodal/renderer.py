"""Patches to vLLM's renderer, which has no registry of caches. Each leaves alone a configuration that is not ours."""

import functools
import json
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from blake3 import blake3

from vllm_ascend_cache.adapters import versions
from vllm_ascend_cache.adapters.multimodal import plan_of


@functools.cache
def install() -> None:
    from vllm.multimodal.registry import MultiModalRegistry
    from vllm.renderers import base

    owner = MultiModalRegistry if versions.release_line() == "0.23" else base
    owner.processor_cache_from_config = _choosing_ours(owner.processor_cache_from_config)
    renderer = base.BaseRenderer
    renderer._process_multimodal = _as_one_request(renderer._process_multimodal)
    renderer._process_tokens = _with_exact_keys(renderer._process_tokens)
    renderer._process_tokens_async = _with_exact_keys(renderer._process_tokens_async)


def _choosing_ours(factory: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(factory)
    def processor_cache_from_config(*args: Any) -> Any:
        if (plan := plan_of(config := args[-1])) and plan.processor_bytes:
            from vllm_ascend_cache.adapters.multimodal.processor import ProcessorCache

            return ProcessorCache(config, plan)
        return factory(*args)

    return processor_cache_from_config


def _as_one_request(process: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(process)
    def process_multimodal(renderer: Any, *args: Any, **kwargs: Any) -> Any:
        with getattr(renderer.mm_processor_cache, "serving", nullcontext)():
            return process(renderer, *args, **kwargs)

    return process_multimodal


def _with_exact_keys(process: Callable[..., Any]) -> Callable[..., Any]:
    """Works for a coroutine function too, since it only changes an argument."""
    hashes_files = versions.release_line() == "0.23"

    @functools.wraps(process)
    def process_tokens(renderer: Any, prompt: dict[str, Any], **kwargs: Any) -> Any:
        if plan_of(renderer.config) and (media := prompt.get("multi_modal_data")):
            prompt = dict(prompt)
            if ids := prompt.get("multi_modal_uuids"):
                salt = prompt.get("cache_salt")
                prompt["multi_modal_uuids"] = {kind: _scoped(salt, kind, ids[kind]) for kind in ids}
            if hashes_files and isinstance(images := media.get("image"), list):
                # This line hashes an image's file, although a request's `media_io_kwargs` decide how it is decoded.
                prompt["multi_modal_data"] = {**media, "image": [getattr(image, "media", image) for image in images]}
        return process(renderer, prompt, **kwargs)

    return process_tokens


def _scoped(salt: str | None, modality: str, ids: Any) -> Any:
    """vLLM would take a client's id as the key itself, which another tenant could send too, or a hash could equal."""
    if isinstance(ids, str):
        return f"id-{blake3(json.dumps([salt or None, modality, ids]).encode()).hexdigest()}"
    return [_scoped(salt, modality, one) for one in ids] if isinstance(ids, list | tuple) else ids
