"""Processor outputs, in this process's memory or shared with other API servers."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.multimodal.cache import BaseMultiModalProcessorCache
from vllm.utils.cache import CacheInfo
from vllm.utils.jsontree import json_iter_leaves

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters.keys.namespace import processor_namespace
from vllm_ascend_cache.adapters.multimodal import Plan, codec, metrics_for
from vllm_ascend_cache.adapters.multimodal.codec import Output
from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.common.weight_versions import WeightVersions
from vllm_ascend_cache.multimodal import scratch
from vllm_ascend_cache.multimodal.ids import CLIENT_ID
from vllm_ascend_cache.multimodal.in_memory import MemoryCache
from vllm_ascend_cache.multimodal.owners import Access, Owner
from vllm_ascend_cache.multimodal.shared import SharedCache
from vllm_ascend_cache.storage.erasures import Erasures


class _Request(threading.local):
    # What the request on this thread has found or made. vLLM fails if an item that it was promised is gone.
    outputs: dict[str, Output] | None = None
    access = Access()


class ProcessorCache(BaseMultiModalProcessorCache):
    """Only what is processed within `serving` is kept: not vLLM's warm-up, nor tensors that a client sent."""

    def __init__(self, config: VllmConfig, plan: Plan) -> None:
        self._metrics = metrics_for(config, "processor")
        self.shared = None
        if plan.directory:
            if not settings.current().processor_dir:
                with suppress(OSError):
                    scratch.use(Path(plan.directory))
            namespace = processor_namespace(config, codec.VERSION)
            self.shared = SharedCache(Path(plan.directory), plan.processor_bytes, namespace, self._metrics)
        # Beside a shared cache, it holds only what cannot be turned into bytes.
        self._own: MemoryCache[tuple[Owner, str], Output] = MemoryCache(
            plan.processor_bytes, _size, None if self.shared else self._metrics
        )
        self._request = _Request()
        self._weight_versions = WeightVersions(plan.weight_versions)
        self._num_weight_changes = self._weight_versions.num_weight_changes
        self._reported = CacheInfo(hits=0, total=0)
        self._has_warned = False
        # vLLM clears the cache once as it starts and once after its warm-up, which must not cost the others theirs.
        self._num_clears_to_skip, self._has_warmed_up = 1, False

    @contextmanager
    def serving(self, access: Access) -> Iterator[None]:
        self._num_clears_to_skip, self._has_warmed_up = 0, True
        if self._weight_versions.num_weight_changes != self._num_weight_changes:
            self._num_weight_changes = self._weight_versions.num_weight_changes
            self.clear_cache()
        self._request.outputs, self._request.access = {}, access
        try:
            yield
        finally:
            self._request.outputs = None

    def is_cached(self, mm_hashes: list[str]) -> list[bool]:
        if (outputs := self._request.outputs) is None:
            if not self._has_warmed_up:
                self._num_clears_to_skip, self._has_warmed_up = self._num_clears_to_skip + 1, True
            return [False] * len(mm_hashes)
        if self._request.access.hits:
            outputs.update(self._find([key for key in mm_hashes if key not in outputs]))
        found = [key in outputs for key in mm_hashes]
        self._metrics.add(queries=len(found), hits=sum(found))
        return found

    def is_cached_item(self, mm_hash: str) -> bool:
        return self.is_cached([mm_hash])[0]

    def get_and_update_item(self, mm_item: Output | None, mm_hash: str) -> Output:
        outputs = self._request.outputs
        if outputs is not None and mm_hash in outputs:
            return outputs[mm_hash]
        assert mm_item is not None, "vLLM passes each item that `is_cached` did not find"
        if outputs is not None:
            outputs[mm_hash] = mm_item
            if self._request.access.stores:
                self._keep(mm_hash, mm_item)
        return mm_item

    def touch_sender_cache_item(self, mm_hash: str) -> None:
        """`is_cached` has done so."""

    def clear_cache(self) -> None:
        self._own.clear()
        if self._num_clears_to_skip:
            self._num_clears_to_skip -= 1
        elif self.shared:
            self.shared.clear()

    def drop_erased(self, erasures: Erasures) -> None:
        """From this process's memory. The directory is swept."""
        self._own.drop(lambda entry: entry[0].is_erased(erasures))

    def make_stats(self, *, delta: bool = False) -> CacheInfo:
        total = CacheInfo(hits=int(self._metrics.values["hits"]), total=int(self._metrics.values["queries"]))
        if not delta:
            return total
        before, self._reported = self._reported, total
        return total - before

    def _find(self, keys: list[str]) -> dict[str, Output]:
        owner = self._request.access.owner
        found = {key: output for (_, key), output in self._own.get_many((owner, key) for key in keys).items()}
        if self.shared:
            missing = {self._shared_key(key): key for key in keys if key not in found}
            for shared_key, payload in self.shared.get_many(missing, owner).items():
                with self._forgiving():
                    found[missing[shared_key]] = codec.decode(payload)
        return found

    def _keep(self, key: str, output: Output) -> None:
        owner = self._request.access.owner
        if self.shared:
            with self._forgiving():
                self.shared.put_later(self._shared_key(key), codec.encode(output), owner)
                return
        self._own.put_many({(owner, key): _compact(output)})

    def _shared_key(self, key: str) -> str:
        return self._request.access.shared_key(key, is_from_an_id=key.startswith(CLIENT_ID))

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        """A model's own functions run here, and may raise anything."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Some processor outputs cannot be shared, so each server keeps its own: %r", error)


def _size(output: Output) -> int:
    leaves = (leaf for element in output[0].values() for leaf in json_iter_leaves(element.data))
    return sum(leaf.nbytes if isinstance(leaf, torch.Tensor | np.ndarray) else 8 for leaf in leaves)


def _compact(output: Output) -> Output:
    """An item is a slice of its request's batch, and would keep all of that alive beyond the budget."""
    for element in output[0].values():
        if isinstance(data := element.data, torch.Tensor) and data.untyped_storage().nbytes() > data.nbytes:
            element.data = data.clone()
    return output
