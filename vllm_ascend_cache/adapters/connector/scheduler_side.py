"""The connector's work in the scheduler: a session for each request, over one hierarchy of tiers."""

import logging
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters import compat, metrics, scheduler
from vllm_ascend_cache.adapters.connector import namespace
from vllm_ascend_cache.adapters.connector.lora import Adapters
from vllm_ascend_cache.adapters.connector.worker_side import Rank
from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.common.weight_versions import WeightVersions
from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.kv_offload.hand_off import HandOff
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.kv_offload.scheduler.manager import TierManager
from vllm_ascend_cache.kv_offload.scheduler.request_state import RequestTierState
from vllm_ascend_cache.storage.format import NAMESPACE_BYTES

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.request import Request

logger = logging.getLogger("vllm.ascend_cache")


class SchedulerSide:
    def __init__(self, config: "VllmConfig", ranks: Sequence[Rank]) -> None:
        if any((rank.layout, rank.tensors) != (ranks[0].layout, ranks[0].tensors) for rank in ranks):
            raise settings.SettingError("KV tiers cannot be used with ranks whose caches differ in shape.")
        options = settings.current()
        lower = tier_specs.open_all(options)
        parts = namespace.describe(config, ranks[0].tensors, len(ranks)) if lower else {}
        regions = [Region(rank.layout, rank.region, populate=bool(lower)) for rank in ranks]
        self.tiers = TierManager(
            regions,
            lower,
            namespace.namespace_of(parts) if lower else secrets.token_bytes(NAMESPACE_BYTES),
            RetentionPolicy(options.retention_policy, regions[0].num_slots, priority_share=options.priority_share),
            options.tier_timeout,
            partial(metrics.publisher, config),
        )
        self.sessions: dict[str, RequestTierState] = {}
        self._hand_off = HandOff(parts)
        self._weight_versions = WeightVersions(ranks[0].weight_versions)
        self._num_weight_changes = self._weight_versions.num_weight_changes
        self._adapters = Adapters(self._weight_versions)
        # By request id, for those with an adapter.
        self._is_faithful: dict[str, Callable[[], bool]] = {}
        self._speculates = config.speculative_config is not None
        self._announce(len(ranks))

    def add(self, request: "Request") -> None:
        if request.lora_request:
            self._is_faithful[request.request_id] = self._adapters.salt(request)
        publishes = self._hand_off.is_prefill(request.kv_transfer_params)
        self.sessions[request.request_id] = RequestTierState(
            self.tiers, *scheduler.priority_of(request, settings.current()), publishes
        )

    def session(self, request_id: str) -> RequestTierState:
        """Barred first, if its adapter is no longer the one that its hashes name."""
        session = self.sessions[request_id]
        if request_id in self._is_faithful and not self._is_faithful[request_id]():
            session.disable()
        return session

    def restore(self, request: "Request", num_local_tokens: int) -> bool:
        """Whether the request's session holds all that it is going to."""
        layout = self.tiers.layout
        start = num_local_tokens // layout.block_size
        # The last token must be computed for its logits. Only plain attention can do that in a block that it loads.
        stop = min((request.num_tokens - 1) // layout.block_size, len(request.block_hashes))
        is_full_hit = start >= stop
        if not (is_full_hit or layout.state_groups or self._speculates):
            stop = len(request.block_hashes)
        # Streamed input replaces tokens that were hashed already.
        if not request.resumable:
            self.sessions[request.request_id].begin(request.block_hashes[:start], is_full_hit)
        wanted = () if compat.skips_external_kv(request) else request.block_hashes[start:stop]
        num_promised = 0 if request.num_preemptions else self._hand_off.num_promised(request.kv_transfer_params)
        return self.session(request.request_id).restore(wanted, max(0, num_promised - start))

    def finish(self, request: "Request") -> dict[str, Any] | None:
        """The request has ended. Returns its answer's `kv_transfer_params`."""
        session = self.sessions.get(request.request_id)
        if session is None:
            return None
        session.final_hashes = request.block_hashes
        if not self._hand_off.is_prefill(request.kv_transfer_params):
            return None
        num_blocks = request.num_prompt_tokens // self.tiers.layout.block_size
        return self._hand_off.promise(session.num_published(request.block_hashes[:num_blocks]))

    def forget_if_over(self, request_id: str) -> None:
        if self.sessions[request_id].is_over:
            del self.sessions[request_id]
            self._is_faithful.pop(request_id, None)

    def check_weights(self) -> None:
        if self._weight_versions.num_weight_changes != self._num_weight_changes:
            self._num_weight_changes = self._weight_versions.num_weight_changes
            if not self.tiers.is_suspended:
                logger.warning("The weights have changed. KV that is stored from now on serves this engine alone.")
            self.tiers.weights_changed()
            self._hand_off = HandOff({"weights": self.tiers.namespace.hex()})

    def _announce(self, num_ranks: int) -> None:
        layout, num_slots = self.tiers.layout, self.tiers.host.num_slots
        logger.info(
            "KV tiers: the host holds %d blocks in %s over %d rank(s). The longest prompt that can be restored "
            "whole has %s tokens; --kv-offloading-size raises that.",
            num_slots,
            gib(num_slots * layout.slot_bytes * num_ranks),
            num_ranks,
            f"{layout.num_blocks_in(num_slots) * layout.block_size:,}",
        )
