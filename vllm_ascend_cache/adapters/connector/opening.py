"""Opens an engine's tiers, once its workers have described their caches."""

import secrets
from collections.abc import Sequence
from functools import partial

from vllm.config import VllmConfig

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters import metrics
from vllm_ascend_cache.adapters.connector.messages import WorkerHandshake
from vllm_ascend_cache.adapters.keys import hash_seed, namespace
from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.kv_events.ledger import Ledger
from vllm_ascend_cache.kv_offload import tier_specs
from vllm_ascend_cache.kv_offload.hand_off import HandOff
from vllm_ascend_cache.kv_offload.io.runtime import Runtime
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.kv_offload.scheduler.manager import TierManager
from vllm_ascend_cache.storage.format import NAMESPACE_BYTES


def open_tiers(
    config: VllmConfig, workers: Sequence[WorkerHandshake], ledger: Ledger | None
) -> tuple[TierManager, HandOff]:
    layout, tensors = workers[0].layout, workers[0].tensors
    if any((worker.layout, worker.tensors) != (layout, tensors) for worker in workers):
        raise settings.SettingError("KV tiers cannot be used with ranks whose caches differ in shape.")
    options, parts = settings.current(), {}
    if specs := tier_specs.open_all(options):
        hash_seed.use_fixed_seed()
        loaded = {file: stamp for worker in workers for file, stamp in worker.weight_files.items()}
        repairs = {repair for worker in workers for repair in worker.kv_repairs}
        parts = namespace.describe(config, tensors, len(workers), loaded, repairs)
    regions = [Region(layout, worker.region, populate=bool(specs)) for worker in workers]
    num_slots = regions[0].num_slots
    tiers = TierManager(
        regions,
        specs,
        namespace.namespace_of(parts) if specs else secrets.token_bytes(NAMESPACE_BYTES),
        RetentionPolicy(options.retention_policy, num_slots, priority_share=options.priority_share),
        options.tier_timeout,
        partial(metrics.publisher, config),
        Runtime(),
        ledger,
        namespace.model_names(config),
    )
    logger.info(
        "KV tiers: the host holds %d blocks in %s over %d rank(s). The longest prompt that can be restored "
        "whole has %s tokens; --kv-offloading-size raises that.",
        num_slots,
        gib(num_slots * layout.slot_bytes * len(workers)),
        len(workers),
        f"{layout.num_blocks_in(num_slots) * layout.block_size:,}",
    )
    return tiers, HandOff(parts)
