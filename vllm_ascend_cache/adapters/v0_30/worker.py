"""The stock 310P worker, with our model runner."""

from typing_extensions import override
from vllm_ascend._310p.worker_310p import NPUWorker310

from vllm_ascend_cache.adapters.worker.kv_memory import SizingWorker
from vllm_ascend_cache.adapters.worker.layers import CheckingWorker
from vllm_ascend_cache.adapters.worker.runner_v1 import ModelRunner
from vllm_ascend_cache.adapters.worker.weights import WatchedWorker
from vllm_ascend_cache.upstream import patches


@patches.checked
class Worker(CheckingWorker, SizingWorker, WatchedWorker, NPUWorker310):
    @override
    def _create_model_runner(self) -> object:
        # mypy sees the newest release line, which has no choice of runners.
        if self.use_v2_model_runner:  # type: ignore[attr-defined]
            return super()._create_model_runner()
        return ModelRunner(self.vllm_config, self.device)
