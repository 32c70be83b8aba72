"""The connector's work in the scheduler: the tiers, and each request's state in them."""

import itertools
import logging
import secrets
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters import metrics, scheduler
from vllm_ascend_cache.adapters.connector.worker_side import Rank
from vllm_ascend_cache.adapters.keys import namespace
from vllm_ascend_cache.adapters.scheduler.encoder_keys import rehash
from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.kv_offload.hand_off import HandOff
from vllm_ascend_cache.kv_offload.io.runtime import Runtime
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.kv_offload.scheduler.manager import TierManager
from vllm_ascend_cache.kv_offload.scheduler.request_state import RequestTierState
from vllm_ascend_cache.storage.format import NAMESPACE_BYTES
from vllm_ascend_cache.storage.tags import tenant_of
from vllm_ascend_cache.upstream import compat

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

    from vllm_ascend_cache.adapters.events.announcer import Announcer

logger = logging.getLogger("vllm.ascend_cache")


class SchedulerSide:
    def __init__(self, config: "VllmConfig", ranks: Sequence[Rank], announcer: "Announcer | None") -> None:
        if any((rank.layout, rank.tensors) != (ranks[0].layout, ranks[0].tensors) for rank in ranks):
            raise settings.SettingError("KV tiers cannot be used with ranks whose caches differ in shape.")
        options = settings.current()
        specs = tier_specs.open_all(options)
        loaded = {file: stamp for rank in ranks for file, stamp in rank.weight_files.items()}
        parts = namespace.describe(config, ranks[0].tensors, len(ranks), loaded) if specs else {}
        regions = [Region(rank.layout, rank.region, populate=bool(specs)) for rank in ranks]
        self.tiers = TierManager(
            regions,
            specs,
            namespace.namespace_of(parts) if specs else secrets.token_bytes(NAMESPACE_BYTES),
            RetentionPolicy(options.retention_policy, regions[0].num_slots, priority_share=options.priority_share),
            options.tier_timeout,
            partial(metrics.publisher, config),
            Runtime(),
            announcer.ledger if announcer else None,
            namespace.model_names(config),
        )
        self._erasures = self.tiers.erasures.latest
        self._announcer = announcer
        self.requests: dict[str, RequestTierState] = {}
        # Whether the workers must finish every copy before the next step.
        self.must_flush = False
        self._hand_off = HandOff(parts)
        self._arrivals = itertools.count()
        self._has_priorities = config.scheduler_config.policy == "priority"
        self._speculates = config.speculative_config is not None
        # Those that vLLM's half will not load for while other loads bring the same blocks.
        self._behind_loads: set[str] = set()
        self._log_capacity(len(ranks))

    def add(self, request: "Request") -> None:
        rank = (request.priority if self._has_priorities else 0, next(self._arrivals))
        publishes = self._hand_off.is_prefill(request.kv_transfer_params)
        state = RequestTierState(self.tiers, rank, scheduler.options_of(request, settings.current()), publishes)
        state.answer_hashes = lambda: request.block_hashes[request.num_prompt_tokens // self.tiers.layout.block_size :]
        state.tag = self.tiers.erasures.latest.tag_for(tenant_of(request.cache_salt))
        if state.tag.erased_at:
            # No earlier block has these hashes, on any device or in any tier, whether or not it has a tag.
            request.cache_salt = f"{request.cache_salt}\0{state.tag.erased_at}"
            rehash(request)
        if self._announcer:
            state.label_of = self._announcer.finder(request)
        self.requests[request.request_id] = state
        # Streamed input replaces tokens that were hashed already.
        if request.resumable:
            state.disable()

    def disable(self, request: "Request") -> None:
        self.requests[request.request_id].disable()

    def follow_erasures(self) -> list[str]:
        """Returns the ids of the requests whose salt has been erased since they came. Their blocks are not kept."""
        if (erasures := self.tiers.erasures.latest) is self._erasures:
            return []
        self._erasures = erasures
        erased = [request_id for request_id, state in self.requests.items() if erasures.covers(state.tag)]
        for request_id in erased:
            self.requests[request_id].disable()
        self.tiers.host.erase(erasures)
        self.tiers.report_usage()
        return erased

    def rank_of(self, request: "Request") -> tuple[int, int]:
        return self.requests[request.request_id].order

    def is_waiting(self, request: "Request") -> bool:
        """Whether a lookup for this waiting request would only be put off again."""
        return request.request_id in self._behind_loads or self.requests[request.request_id].is_waiting

    def loading(self, request_ids: set[str]) -> set[str]:
        return {one for one in request_ids if one in self.requests and self.requests[one].is_loading}

    def wait_for_a_load(self, request: "Request") -> None:
        self._behind_loads.add(request.request_id)

    def restore(self, request: "Request", num_local_tokens: int) -> bool:
        """Whether the host holds, for this request, all that it is going to."""
        layout, state = self.tiers.layout, self.requests[request.request_id]
        # A preempted request first waits for its own stores. 0.23 would fail an assertion otherwise.
        if state.is_copying:
            return False
        start = num_local_tokens // layout.block_size
        # The last token must be computed for its logits. Only plain attention can do that in a block that it loads.
        stop = min((request.num_tokens - 1) // layout.block_size, len(request.block_hashes))
        is_full_hit = start >= stop
        if not (is_full_hit or layout.state_groups or self._speculates):
            stop = len(request.block_hashes)
        state.begin(request.block_hashes[:start], is_full_hit)
        wanted = () if compat.skips_external_kv(request) else request.block_hashes[start:stop]
        num_promised = 0 if request.num_preemptions else self._hand_off.num_promised(request.kv_transfer_params)
        return state.restore(wanted, max(0, num_promised - start))

    def finish_load(self, request_id: str) -> None:
        self._behind_loads.clear()
        self.requests[request_id].finish_load()
        self.forget_if_over(request_id)

    def finish(self, request: "Request") -> dict[str, Any] | None:
        """The request has ended. Returns its answer's `kv_transfer_params`."""
        state = self.requests.get(request.request_id)
        if state is None:
            return None
        state.final_hashes = request.block_hashes
        if request.num_computed_tokens < request.num_tokens - 1:
            # A step in flight can end a request that has since been preempted. 0.30 would then offer the last blocks
            # that it had, which may be another request's by now.
            state.stop_storing()
        if not self._hand_off.is_prefill(request.kv_transfer_params):
            return None
        num_blocks = request.num_prompt_tokens // self.tiers.layout.block_size
        return self._hand_off.promise(state.num_published(request.block_hashes[:num_blocks]))

    def forget_if_over(self, request_id: str) -> None:
        if self.requests[request_id].is_over:
            del self.requests[request_id]

    def weights_changed(self) -> None:
        self.tiers.weights_changed()
        self._hand_off = HandOff({"weights": self.tiers.scope.namespace.hex()})

    def _log_capacity(self, num_ranks: int) -> None:
        layout, num_slots = self.tiers.layout, self.tiers.host.num_slots
        logger.info(
            "KV tiers: the host holds %d blocks in %s over %d rank(s). The longest prompt that can be restored "
            "whole has %s tokens; --kv-offloading-size raises that.",
            num_slots,
            gib(num_slots * layout.slot_bytes * num_ranks),
            num_ranks,
            f"{layout.num_blocks_in(num_slots) * layout.block_size:,}",
        )
