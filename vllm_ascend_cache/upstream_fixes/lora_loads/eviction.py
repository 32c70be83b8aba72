"""Takes what some requests have computed out of the device's caches. It goes by hashes, which outlast a request."""

from collections.abc import Collection

from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.request import Request

from vllm_ascend_cache.kv_offload.layout import hash_of
from vllm_ascend_cache.upstream import encoder_outputs


def blocks_of(scheduler: Scheduler, request: Request) -> set[int]:
    groups = scheduler.kv_cache_manager.get_blocks(request.request_id).blocks
    return {block.block_id for blocks in groups for block in blocks if not block.is_null}


def with_dependants(scheduler: Scheduler, requests: set[Request], others: Collection[Request]) -> set[Request]:
    """These, and those of the `others` that may have hit their blocks or their encoder's outputs."""
    while True:
        names = {name for one in requests for name in (*one.block_hashes[:1], *_adapted_media(scheduler, one))}
        more = {one for one in others if not names.isdisjoint((*one.block_hashes[:1], *_adapted_media(scheduler, one)))}
        if more <= requests:
            return requests
        requests = requests | more


def evict_blocks(scheduler: Scheduler, requests: Collection[Request]) -> None:
    manager = scheduler.kv_cache_manager
    hashes = {block_hash for one in requests for block_hash in one.block_hashes}
    cached = (block for block in manager.block_pool.blocks if block.block_hash and hash_of(block.block_hash) in hashes)
    manager.evict_blocks({block.block_id for block in cached})


def evict_encoder_outputs(scheduler: Scheduler, ended: Collection[Request]) -> None:
    manager = scheduler.encoder_cache_manager
    names = {name for one in ended for name in _adapted_media(scheduler, one)}
    for waiting in scheduler.requests.values():
        if not names.isdisjoint(_adapted_media(scheduler, waiting)):
            manager.free(waiting)
    encoder_outputs.evict(manager, names)


def _adapted_media(scheduler: Scheduler, request: Request) -> list[str]:
    """The identifiers of its items, if an adapter takes part in encoding them."""
    config = scheduler.vllm_config.lora_config
    is_adapted = request.lora_request and config and config.enable_tower_connector_lora
    return [item.identifier for item in request.mm_features] if is_adapted else []
