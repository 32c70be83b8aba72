"""Patches to vLLM's renderer, which has no registry of caches. Each leaves alone a configuration that is not ours."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from vllm.config import VllmConfig
from vllm.multimodal.cache import BaseMultiModalProcessorCache
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.registry import MultiModalRegistry
from vllm.renderers import base
from vllm.renderers.base import BaseRenderer

from vllm_ascend_cache import request_options
from vllm_ascend_cache.adapters.multimodal import front_end, identifiers, keys, plan_of
from vllm_ascend_cache.adapters.multimodal.processor import ProcessorCache
from vllm_ascend_cache.multimodal.digest import digest
from vllm_ascend_cache.multimodal.ids import CLIENT_ID
from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream.patches import Function


class _Media(dict[str, object]):
    """A request's media, with its options."""

    def __init__(self, media: Mapping[str, object], salt: str | None = None, has_salted_ids: bool = False) -> None:
        super().__init__(media)
        self.salt, self.has_salted_ids = salt, has_salted_ids
        self.stores = request_options.current.get().stores


def install() -> None:
    factory = MultiModalRegistry if compat.is_before("0.35") else base
    patches.around(factory, "processor_cache_from_config", _choosing_ours)
    patches.around(BaseRenderer, "clear_mm_cache", _clearing_ours)
    patches.around(BaseRenderer, "_process_multimodal", _as_one_request)
    patches.around(BaseRenderer, "_process_tokens", _with_exact_keys)
    patches.around(BaseRenderer, "_process_tokens_async", _with_exact_keys)
    if compat.is_before("0.30"):
        for name in ("_process_tokens", "_process_text"):
            patches.around(import_module("vllm.inputs.preprocess").InputPreprocessor, name, _with_the_salt)
    keys.install()
    identifiers.install()


def _choosing_ours(factory: Function, *args: VllmConfig) -> BaseMultiModalProcessorCache | None:
    plan = plan_of(config := args[-1])
    return ProcessorCache(config, plan) if plan and plan.processor_bytes else factory(*args)


def _clearing_ours(clear: Function, renderer: BaseRenderer) -> None:
    """vLLM calls this once its engine has started. So erasures are followed from then on, with or without requests."""
    clear(renderer)
    if ours := front_end.of(renderer):
        ours.clear()


def _as_one_request(
    process: Function,
    renderer: BaseRenderer,
    prompt: object,
    mm_data: Mapping[str, object],
    *args: object,
    skip_mm_cache: bool = False,
    **kwargs: object,
) -> object:
    if not (ours := front_end.of(renderer)):
        return process(renderer, prompt, mm_data, *args, skip_mm_cache=skip_mm_cache, **kwargs)
    media = mm_data if isinstance(mm_data, _Media) else _Media(mm_data)
    access = ours.erasures.access_for(media.salt)._replace(stores=media.stores, has_salted_ids=media.has_salted_ids)
    skip_mm_cache = ours.skips_mm_cache(access, skip_mm_cache)
    with ours.serving(access):
        rendered = process(renderer, prompt, mm_data, *args, skip_mm_cache=skip_mm_cache, **kwargs)
    return rendered | {identifiers.RENDERED_FOR: access.owner}


def _with_exact_keys(process: Function, renderer: BaseRenderer, prompt: dict[str, Any], **kwargs: object) -> object:
    """Works for a coroutine function too, since it only changes an argument."""
    if plan_of(renderer.config) and (media := prompt.get("multi_modal_data")):
        prompt, salt = dict(prompt), prompt.get("cache_salt")
        if ids := prompt.get("multi_modal_uuids"):
            prompt["multi_modal_uuids"] = {kind: _scoped(salt, kind, ids[kind]) for kind in ids}
        if not keys.stock().is_framed and isinstance(images := media.get("image"), list):
            # A file's last bytes could pass for options, and 0.23 leaves out how the file is decoded.
            decoded = [image.media if isinstance(image, MediaWithBytes) else image for image in images]
            media = {**media, "image": decoded}
        prompt["multi_modal_data"] = _Media(media, salt, has_salted_ids=True)
    return process(renderer, prompt, **kwargs)


def _with_the_salt(
    process: Function, preprocessor: object, prompt: dict[str, Any], *args: object, **kwargs: object
) -> object:
    """On 0.23, a prompt that an engine gets unrendered takes this way."""
    if media := prompt.get("multi_modal_data"):
        prompt = prompt | {"multi_modal_data": _Media(media, prompt.get("cache_salt"))}
    return process(preprocessor, prompt, *args, **kwargs)


def _scoped(salt: str | None, modality: str, ids: object) -> object:
    """vLLM would take a client's id as the key itself, which another tenant could send too, or a hash could equal."""
    if isinstance(ids, list | tuple):
        return [_scoped(salt, modality, one) for one in ids]
    return None if ids is None else CLIENT_ID + digest(salt or None, modality, ids)
