"""The stock 310P worker, with our model runner."""

from typing import TYPE_CHECKING

from typing_extensions import override
from vllm_ascend._310p.worker_310p import NPUWorker310

from vllm_ascend_cache.adapters.worker.kv_memory import SizingWorker
from vllm_ascend_cache.adapters.worker.layers import CheckingWorker
from vllm_ascend_cache.adapters.worker.weights import WatchedWorker
from vllm_ascend_cache.upstream import patches

if TYPE_CHECKING:
    from vllm_ascend_cache.adapters.v0_35.runner import ModelRunner


@patches.checked
class Worker(CheckingWorker, SizingWorker, WatchedWorker, NPUWorker310):
    @override
    def _create_model_runner(self) -> "ModelRunner":
        # As late as stock imports its own: vllm-ascend patches the runner's bases when the worker is built.
        from vllm_ascend_cache.adapters.v0_35.runner import ModelRunner

        assert self.device is not None
        return ModelRunner(self.vllm_config, self.device)
