"""Patches to vLLM's renderer, which has no registry of caches. Each leaves alone a configuration that is not ours."""

from contextlib import nullcontext
from typing import Any
from weakref import WeakKeyDictionary

from vllm.config import VllmConfig
from vllm.multimodal.cache import BaseMultiModalProcessorCache
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.registry import MultiModalRegistry
from vllm.renderers import base
from vllm.renderers.base import BaseRenderer

from vllm_ascend_cache import request_options
from vllm_ascend_cache.adapters.multimodal import keys, plan_of
from vllm_ascend_cache.adapters.multimodal.processor import ProcessorCache
from vllm_ascend_cache.multimodal.digest import digest
from vllm_ascend_cache.multimodal.ids import MediaIds
from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream.patches import Function

_ids: WeakKeyDictionary[BaseRenderer, MediaIds] = WeakKeyDictionary()


class _NotToStore(dict[str, object]):
    """The media of a request with `cache_store: 0`. Nothing else that we control reaches the processor's thread."""


def install() -> None:
    factory = MultiModalRegistry if compat.is_before("0.35") else base
    patches.around(factory, "processor_cache_from_config", _choosing_ours)
    patches.around(BaseRenderer, "_process_multimodal", _as_one_request)
    patches.around(BaseRenderer, "_process_tokens", _with_exact_keys)
    patches.around(BaseRenderer, "_process_tokens_async", _with_exact_keys)
    keys.install()


def _choosing_ours(factory: Function, *args: VllmConfig) -> BaseMultiModalProcessorCache | None:
    plan = plan_of(config := args[-1])
    return ProcessorCache(config, plan) if plan and plan.processor_bytes else factory(*args)


def _as_one_request(
    process: Function, renderer: BaseRenderer, prompt: object, mm_data: object, *args: object, **kwargs: object
) -> object:
    if not plan_of(renderer.config):
        return process(renderer, prompt, mm_data, *args, **kwargs)
    stores = request_options.current.get().stores and not isinstance(mm_data, _NotToStore)
    ours = cache if isinstance(cache := renderer.mm_processor_cache, ProcessorCache) else None
    ids = _ids.setdefault(renderer, MediaIds(ours.shared if ours else None))
    with keys.exact(renderer.config, ids, stores), ours.serving(stores) if ours else nullcontext():
        return process(renderer, prompt, mm_data, *args, **kwargs)


def _with_exact_keys(process: Function, renderer: BaseRenderer, prompt: dict[str, Any], **kwargs: object) -> object:
    """Works for a coroutine function too, since it only changes an argument."""
    if plan_of(renderer.config) and (media := prompt.get("multi_modal_data")):
        prompt = dict(prompt)
        if ids := prompt.get("multi_modal_uuids"):
            salt = prompt.get("cache_salt")
            prompt["multi_modal_uuids"] = {kind: _scoped(salt, kind, ids[kind]) for kind in ids}
        if not keys.stock().is_framed and isinstance(images := media.get("image"), list):
            # A file's last bytes could pass for options, and 0.23 leaves out how the file is decoded.
            decoded = [image.media if isinstance(image, MediaWithBytes) else image for image in images]
            prompt["multi_modal_data"] = {**media, "image": decoded}
        if not request_options.current.get().stores:
            prompt["multi_modal_data"] = _NotToStore(prompt["multi_modal_data"])
    return process(renderer, prompt, **kwargs)


def _scoped(salt: str | None, modality: str, ids: object) -> object:
    """vLLM would take a client's id as the key itself, which another tenant could send too, or a hash could equal."""
    if isinstance(ids, list | tuple):
        return [_scoped(salt, modality, one) for one in ids]
    return None if ids is None else keys.CLIENT_ID + digest(salt or None, modality, ids)
