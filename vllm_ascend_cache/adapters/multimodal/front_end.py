"""What one API server, or one `LLM`, has cached of its requests' media."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from vllm.renderers.base import BaseRenderer

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters.keys.namespace import model_names, processor_namespace
from vllm_ascend_cache.adapters.multimodal import Plan, codec, erasable_storages, keys, plan_of
from vllm_ascend_cache.adapters.multimodal.processor import ProcessorCache
from vllm_ascend_cache.multimodal.erasing import MediaErasures
from vllm_ascend_cache.multimodal.ids import MediaIds
from vllm_ascend_cache.multimodal.owners import Access
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.upstream import compat, patches


class FrontEnd:
    """vLLM's own caches know no owners, and cannot drop an entry. So they get as little as the set-up allows.

    Its cache for the routes that do not reach the engine gets nothing. Its `shm` cache, which only an option selects,
    gets the items that have no salt and may be stored, until an erasure covers them.
    """

    def __init__(self, renderer: BaseRenderer, plan: Plan) -> None:
        self._config = config = renderer.config
        main = renderer.mm_processor_cache
        self._has_vllms_cache = main is not None and not isinstance(main, ProcessorCache)
        self.cache = main if isinstance(main, ProcessorCache) else None
        if self._has_vllms_cache:
            self.cache = _replace_processor_only_cache(renderer, plan)
        self.ids = MediaIds(self.cache.shared if self.cache else None)
        storages = erasable_storages(plan)
        namespace = processor_namespace(config, codec.VERSION) if storages else b""
        self.erasures = MediaErasures(storages, namespace, model_names(config), self._drop_erased)
        self.erasures.wait(settings.current().tier_timeout)
        self._owner_of_vllms_cache = self.erasures.access_for(None).owner

    def skips_mm_cache(self, access: Access, is_asked_to: bool) -> bool:
        """vLLM's `skip_mm_cache`, which chooses the cache that the engine has no part in."""
        is_unfit = access.owner != self._owner_of_vllms_cache or not access.stores
        return self._has_vllms_cache and (is_asked_to or is_unfit)

    @contextmanager
    def serving(self, access: Access) -> Iterator[None]:
        """For the request that this thread processes."""
        try:
            with (
                keys.exact(self._config, self.ids, access),
                self.cache.serving(access) if self.cache else nullcontext(),
            ):
                yield
        finally:
            self.erasures.after_writes_of(access.owner)

    def clear(self) -> None:
        """What vLLM's `clear_mm_cache` does not reach."""
        if self.cache and self._has_vllms_cache:
            self.cache.clear_cache()

    def _drop_erased(self, erasures: Erasures) -> None:
        self.ids.drop_erased(erasures)
        if self.cache:
            self.cache.drop_erased(erasures)


_front_ends: weakref.WeakKeyDictionary[BaseRenderer, FrontEnd] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def of(renderer: BaseRenderer) -> FrontEnd | None:
    """None for a configuration that is not ours. The first call starts threads, so it must follow the engine's fork."""
    if not (plan := plan_of(renderer.config)):
        return None
    with _lock:
        if renderer not in _front_ends:
            _front_ends[renderer] = front_end = FrontEnd(renderer, plan)
            weakref.finalize(renderer, front_end.erasures.close)
        return _front_ends[renderer]


def _replace_processor_only_cache(renderer: BaseRenderer, plan: Plan) -> ProcessorCache:
    budget = int(renderer.model_config.get_multimodal_config().mm_processor_cache_gb * 2**30)
    ours = ProcessorCache(renderer.config, plan._replace(processor_bytes=budget, directory=None))
    if compat.is_before("0.35"):
        patches.replace(renderer._readonly_mm_processor, "cache", ours)  # type: ignore[attr-defined]
    else:
        patches.replace(renderer, "_mm_processor_only_cache", ours)
    return ours
