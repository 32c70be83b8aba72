"""Brings every way of replacing a running model's weights to one method, which the caches extend."""

from typing import TYPE_CHECKING, Any

from typing_extensions import override

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as _Runner
    from vllm.v1.worker.worker_base import WorkerBase as _Worker
else:
    _Runner = _Worker = object


class WatchedRunner(_Runner):
    def weights_will_change(self) -> None:
        pass

    @override
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.weights_will_change()
        super().reload_weights(*args, **kwargs)


class WatchedWorker(_Worker):
    @override
    def update_weights(self, *args: Any, **kwargs: Any) -> None:
        self.model_runner.weights_will_change()
        super().update_weights(*args, **kwargs)
