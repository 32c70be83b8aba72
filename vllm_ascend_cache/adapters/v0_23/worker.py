"""The stock 310P worker, with our model runner."""

from typing_extensions import override
from vllm_ascend._310p import worker_310p

from vllm_ascend_cache.adapters import patches
from vllm_ascend_cache.adapters.patches import overridden
from vllm_ascend_cache.adapters.v0_23.runner import ModelRunner
from vllm_ascend_cache.adapters.weights import WatchedWorker


@patches.checked
class Worker(WatchedWorker, worker_310p.NPUWorker310):
    @override
    def init_device(self) -> None:
        # This line has no factory for the runner.
        with overridden(worker_310p, "NPUModelRunner310", ModelRunner):
            super().init_device()
