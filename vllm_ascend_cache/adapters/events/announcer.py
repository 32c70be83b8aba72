"""Takes over the device's KV events from vLLM, and publishes them with the tiers'."""

import logging
from array import array
from collections.abc import Callable
from itertools import chain
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_events import AllBlocksCleared, BlockRemoved, BlockStored, KVCacheEvent
from vllm.v1.core.kv_cache_utils import KVCacheBlock, maybe_convert_block_hash
from vllm.v1.request import Request

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters.events.labels import Labeller
from vllm_ascend_cache.adapters.events.publisher import Publisher
from vllm_ascend_cache.kv_events.ledger import Key, Label, Ledger, Run
from vllm_ascend_cache.kv_offload.layout import group_of, hash_of, key_of
from vllm_ascend_cache.upstream import compat, patches

if TYPE_CHECKING:
    from vllm.v1.core.sched.scheduler import Scheduler

logger = logging.getLogger("vllm.ascend_cache")


class Announcer:
    """vLLM's own events remove a block while a second copy stays, and cannot be repeated after a reset."""

    def __init__(self, scheduler: "Scheduler") -> None:
        manager = scheduler.kv_cache_manager
        pool = manager.block_pool
        is_for_router = (
            settings.current().event_format or ("vllm" if compat.is_before("0.30") else "router")
        ) == "router"
        self.ledger = Ledger()
        self._labeller = Labeller(manager, is_for_router)
        self._publisher = Publisher(scheduler.kv_event_publisher, scheduler.kv_events_config, is_for_router)
        self._kinds = manager.kv_cache_event_metadata
        self._block_size = pool.hash_block_size

        patches.replace(pool, "enable_kv_cache_events", False)
        patches.replace(manager, "take_events", self.publish)
        self._pool_cache_full_blocks = patches.replace(pool, "cache_full_blocks", self._cache_full_blocks)
        self._pool_evict = patches.replace(pool, "_maybe_evict_cached_block", self._evict)
        self._pool_reset = patches.replace(pool, "reset_prefix_cache", self._reset_prefix_cache)
        if not compat.is_before("0.30"):
            patches.replace(pool, "emit_cached_block_events", self._report_hit)
        if is_for_router:
            logger.info("KV events are for vllm-router. Give it --kv-event-block-size %d.", self._block_size)
        else:
            logger.info(
                "KV events are in vLLM's format. vllm-router needs %s=router.", settings.variable("event_format")
            )

    def finder(self, request: Request) -> Callable[[Key], Label | None]:
        return self._labeller.finder(request, self.ledger.device.labels)

    def publish(self) -> None:
        """vLLM calls this once a step, and so is left with no events of the device to publish."""
        ledger = self.ledger
        ledger.must_start_over |= self._publisher.has_new_subscriber()
        cleared = [AllBlocksCleared()] if ledger.must_start_over else []
        if (runs := ledger.take()) or cleared:
            self._publisher.publish(chain(cleared, map(self._event_of, runs)))

    def close(self) -> None:
        self._publisher.close()

    def _event_of(self, run: Run) -> KVCacheEvent:
        group = group_of(run.keys[0])
        hashes = [maybe_convert_block_hash(hash_of(key)) for key in run.keys]
        if not run.labels:
            return BlockRemoved(hashes, run.medium, self._labeller.group_numbers[group])
        first = run.labels[0]
        token_ids = array("i", b"".join([label.token_ids for label in run.labels])).tolist()
        return BlockStored(
            block_hashes=hashes,
            parent_block_hash=first.parent and maybe_convert_block_hash(hash_of(first.parent)),
            token_ids=token_ids,
            block_size=self._block_size,
            medium=run.medium,
            group_idx=self._labeller.group_numbers[group],
            kv_cache_spec_kind=self._kinds[group][0],
            kv_cache_spec_sliding_window=self._kinds[group][1],
            **first.request_fields,
            **{name: [label.block_fields[name] for label in run.labels] for name in first.block_fields},
        )

    # In place of the pool's methods.

    def _cache_full_blocks(
        self,
        request: Request,
        blocks: list[KVCacheBlock],
        num_cached_blocks: int,
        num_full_blocks: int,
        block_size: int,
        kv_cache_group_id: int,
        **kwargs: Any,
    ) -> None:
        self._pool_cache_full_blocks(
            request, blocks, num_cached_blocks, num_full_blocks, block_size, kv_cache_group_id, **kwargs
        )
        for label in self._labeller.labels(request, kv_cache_group_id, num_cached_blocks, num_full_blocks):
            if key := blocks[label.position].block_hash:
                self.ledger.device.add(key, label)

    def _evict(self, block: KVCacheBlock) -> bool:
        key = block.block_hash
        if was_cached := self._pool_evict(block):
            self.ledger.device.remove(key)
        return was_cached

    def _reset_prefix_cache(self) -> bool:
        if not self._pool_reset():
            return False
        self.ledger.device.forget_all()
        self.ledger.must_start_over = True
        return True

    def _report_hit(self, request: Request, num_cached_blocks: int, block_size: int, kv_cache_group_id: int) -> None:
        """For a request with `kv_cache_report_mode: full`."""
        self.ledger.device.repeat(key_of(one, kv_cache_group_id) for one in request.block_hashes[:num_cached_blocks])
