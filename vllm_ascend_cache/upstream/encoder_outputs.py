"""Takes outputs out of vLLM's encoder cache on the device, which otherwise gives one up only to make room."""

from collections.abc import Iterable

from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

from vllm_ascend_cache.upstream import compat


def evict(manager: EncoderCacheManager, identifiers: Iterable[str]) -> None:
    """Those that no request holds. The workers free them in the next step."""
    for identifier in manager.freeable.keys() & identifiers:
        manager.num_free_slots += manager.freeable.pop(identifier)
        manager.freed.append(identifier)
        del manager.cached[identifier]
        if not compat.is_before("0.35"):
            from vllm.distributed.ec_transfer.ec_events import ECRemoved
            from vllm.distributed.kv_events import MEDIUM_GPU

            del manager.num_embeds_by_hash[identifier]
            manager._record_event(ECRemoved([identifier], MEDIUM_GPU))
