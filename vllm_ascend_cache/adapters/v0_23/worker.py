"""The stock 310P worker, with our model runner and what only this line's needs."""

from collections.abc import Iterator
from contextlib import contextmanager

from typing_extensions import override
from vllm_ascend._310p import worker_310p
from vllm_ascend.ascend_config import get_ascend_config

from vllm_ascend_cache.adapters.worker.kv_memory import SizingWorker
from vllm_ascend_cache.adapters.worker.layers import CheckingWorker
from vllm_ascend_cache.adapters.worker.runner_v1 import ModelRunner
from vllm_ascend_cache.adapters.worker.weights import WatchedWorker
from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream.patches import overridden


@contextmanager
def _whole_vocabulary() -> Iterator[None]:
    # Looked up in each call, because loading a drafter replaces the object.
    with overridden(get_ascend_config(), "enable_reduce_sample", False):
        yield


@patches.checked
class _ModelRunner(ModelRunner):
    @override
    def load_model(self, *args: object, **kwargs: object) -> None:
        super().load_model(*args, **kwargs)
        # `enable_async_exponential` would make noise for the whole vocabulary, which nothing reads.
        patches.replace(self.sampler, "do_async_exponential", lambda *args, **kwargs: None)
        if self.ascend_config.enable_reduce_sample and not self.is_pooling_model:
            # Grammars, penalties and logprobs all index the whole vocabulary. The drafter keeps its shards.
            patches.wrap(self.get_model(), "compute_logits", _whole_vocabulary())


@patches.checked
class Worker(CheckingWorker, SizingWorker, WatchedWorker, worker_310p.NPUWorker310):
    @override
    def init_device(self) -> None:
        # This line has no factory for the runner.
        with overridden(worker_310p, "NPUModelRunner310", _ModelRunner):
            super().init_device()
