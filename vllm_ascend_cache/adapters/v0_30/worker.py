"""The stock 310P worker, with our model runner."""

from typing_extensions import override
from vllm_ascend._310p.worker_310p import NPUWorker310

from vllm_ascend_cache.adapters import patches
from vllm_ascend_cache.adapters.kv_memory import SizingWorker
from vllm_ascend_cache.adapters.v0_23.runner import ModelRunner
from vllm_ascend_cache.adapters.weights import WatchedWorker


@patches.checked
class Worker(SizingWorker, WatchedWorker, NPUWorker310):
    @override
    def _create_model_runner(self) -> object:
        return (
            super()._create_model_runner() if self.use_v2_model_runner else ModelRunner(self.vllm_config, self.device)
        )
