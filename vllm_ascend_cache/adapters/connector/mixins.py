"""What the scheduler and the model runner do for the tiers. Without tiers, nothing."""

from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

from vllm_ascend_cache.adapters import patches
from vllm_ascend_cache.adapters.connector import lora
from vllm_ascend_cache.adapters.connector.base import Connector
from vllm_ascend_cache.adapters.connector.worker_side import WorkerSide

if TYPE_CHECKING:
    _Base = Any
else:
    _Base = object


class TieredScheduler(_Base):
    """Only for a scheduler that has our connector."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # 0.35 holds freed blocks back in case a load overtakes a step in flight, and cannot then force a reset.
        # Our loads wait for the device.
        self.defer_block_free = False
        if self.retention_queue:
            self.retention_queue.sorts_blocks = True

    def has_requests(self) -> bool:
        # Or 0.23 would go idle with its last stores unfinished.
        return super().has_requests() or self.connector.has_pending_push_work()

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        side, pool = self.connector.scheduler_side, self.kv_cache_manager.block_pool
        side.check_weights()
        if side.tiers.is_suspended and pool.get_num_free_blocks() == pool.num_gpu_blocks - 1:
            self.reset_prefix_cache()
        return super().schedule(*args, **kwargs)

    def reset_prefix_cache(self, *args: Any, **kwargs: Any) -> bool:
        side, pool = self.connector.scheduler_side, self.kv_cache_manager.block_pool
        side.check_weights()
        done = super().reset_prefix_cache(*args, **kwargs)
        # The device's reset works whenever no block is in use, even if a tier's has failed.
        if pool.get_num_free_blocks() == pool.num_gpu_blocks - 1:
            side.tiers.is_suspended = False
        return done


class TieredRunner(_Base):
    def initialize_kv_cache(self, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(*args, **kwargs)
        if (side := worker_side()) and self.lora_config:
            patches.wrap(
                self.lora_manager, "_load_adapter", partial(lora.announcing, weight_versions=side.weight_versions)
            )

    def weights_will_change(self) -> None:
        super().weights_will_change()
        if side := worker_side():
            side.weight_versions.weights_change()


def worker_side() -> WorkerSide | None:
    """This worker's half of our connector, if it has that."""
    connector = get_kv_transfer_group() if has_kv_transfer_group() else None
    return connector.worker_side if isinstance(connector, Connector) else None
