"""Tells every cache when a worker replaces the model's weights or loads an adapter."""

import logging
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from typing_extensions import override

from vllm_ascend_cache.adapters import lora_files, model_files, patches
from vllm_ascend_cache.common.shared_memory import Address
from vllm_ascend_cache.common.weight_versions import WeightVersions
from vllm_ascend_cache.storage.fingerprint import Stamp

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.v1.worker.gpu_model_runner import GPUModelRunner as _Runner
    from vllm.v1.worker.worker_base import WorkerBase as _Worker
else:
    _Runner = _Worker = object

logger = logging.getLogger("vllm.ascend_cache")

# Attributes of the observability config, like the address of the metrics.
_LOADED_FILES = "ascend_cache_loaded_files"
_ADDRESS = "ascend_cache_weight_versions"


def share_versions(config: "VllmConfig") -> None:
    """In the process that starts the engine. They last as long as `config`."""
    if address_of(config):
        return
    try:
        versions = WeightVersions.create(config.parallel_config.data_parallel_size)
    except OSError as error:  # Some sandboxes refuse memfd_create.
        logger.warning("A weight reload will not empty the caches, for lack of anonymous shared memory: %s", error)
        return
    setattr(config.observability_config, _ADDRESS, versions.address)
    weakref.finalize(config.observability_config, id, versions)


def address_of(config: "VllmConfig") -> Address | None:
    return getattr(config.observability_config, _ADDRESS, None)


def versions_of(config: "VllmConfig") -> WeightVersions:
    with suppress(OSError):  # This process is on another host than the first rank.
        return WeightVersions(address_of(config), config.parallel_config.data_parallel_index)
    return WeightVersions(None)


def loaded_files(config: "VllmConfig") -> dict[str, Stamp]:
    """In a worker: the files that the model was loaded from, with their stamps at that time."""
    return vars(config.observability_config).setdefault(_LOADED_FILES, {})


class WatchedRunner(_Runner):
    @override
    def load_model(self, *args: Any, **kwargs: Any) -> None:
        with model_files.noting_loaded_files(loaded_files(self.vllm_config)):
            super().load_model(*args, **kwargs)
        self._weight_versions = versions_of(self.vllm_config)
        if self.lora_config:
            patches.wrap(self.lora_manager, "_load_adapter", self._announcing)

    def weights_will_change(self) -> None:
        self._weight_versions.weights_change()

    @override
    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        self.weights_will_change()
        super().reload_weights(*args, **kwargs)

    def _announcing(self, load: Callable[["LoRARequest"], object]) -> Callable[["LoRARequest"], object]:
        def load_adapter(adapter: "LoRARequest") -> object:
            before = lora_files.mark_of(adapter)
            loaded = load(adapter)
            after = lora_files.mark_of(adapter)
            mark = after if after and before in (None, after) else lora_files.unknown_mark()
            self._weight_versions.adapter_loaded(adapter.lora_int_id, mark)
            return loaded

        return load_adapter


class WatchedWorker(_Worker):
    @override
    def update_weights(self, *args: Any, **kwargs: Any) -> None:
        self.model_runner.weights_will_change()
        super().update_weights(*args, **kwargs)
