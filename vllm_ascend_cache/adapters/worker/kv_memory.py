"""Sizes the KV cache. The stock 310P worker gives it half of the memory that is left, whatever the flags say."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._pytree import tree_leaves
from typing_extensions import override

from vllm_ascend_cache import settings
from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.scheduling import kv_budget
from vllm_ascend_cache.scheduling.kv_budget import Memory, Step
from vllm_ascend_cache.upstream import compat

if TYPE_CHECKING:
    from vllm_ascend._310p.worker_310p import NPUWorker310 as _Worker
else:
    _Worker = object

# Writing a slice of a FRACTAL_NZ tensor, as stock does for a hybrid model, keeps this many copies of all of it.
_COPIES_IN_A_CONVERSION = 2


class SizingWorker(_Worker):
    # None if the plugin has no part in the size.
    _step: Step | None = None
    _left_by_the_trial = 0

    @override
    def determine_available_memory(self) -> int:
        halved = super().determine_available_memory()
        if self.cache_config.num_gpu_blocks_override is not None:
            return halved
        self._step = Step(forward=self.peak_activation_memory)
        # From 0.30 on, the worker shrinks its budget where groups of layers cannot share their tensors.
        scale = 1 if compat.is_before("0.30") else self._scale_kv_cache_memory_for_multi_group(1 << 40) / (1 << 40)
        # vLLM budgets one tensor for a hybrid model's attention and states. The 310P runners allocate one for each.
        allocated_per_byte = 2 if self.model_config.is_hybrid and scale == 1 else 1 / scale
        allowed = int(2 * halved / scale) + self._step.forward
        free = allowed + int(self.init_snapshot.free_memory - self.requested_memory)
        num_bytes = self._choose(Memory(allowed, free, self._scratch_share()), int(halved * allocated_per_byte))
        self.available_kv_cache_memory_bytes = halved if num_bytes is None else int(num_bytes / allocated_per_byte)
        return self.available_kv_cache_memory_bytes

    @override
    def compile_or_warm_up_model(self) -> Any:
        times = super().compile_or_warm_up_model()
        if self._step and not self.rank:
            self._report(self._step)
        return times

    def _choose(self, memory: Memory, stocks: int) -> int | None:
        """The bytes to allocate, or None for stock's."""
        asked, margin = self.cache_config.kv_cache_memory_bytes, settings.current().kv_margin
        if asked is None and margin is None:
            return self._by_default(memory, stocks)
        if failure := self._try_the_worst_step():
            logger.warning("The KV cache may be too large, since %s.", failure)
        assert self._step is not None
        if asked is not None:
            return kv_budget.as_asked(asked, memory, self._step)
        return kv_budget.all_but(margin or 0, memory, self._step)

    def _by_default(self, memory: Memory, stocks: int) -> int | None:
        def gain() -> int:
            assert self._step is not None
            return kv_budget.by_default(memory, self._step) - stocks

        no_room = "that leaves no more than the worst step and its margin"
        # A trial can only make the step larger.
        reason = self._why_no_trial() or (self._try_the_worst_step() if gain() > 0 else no_room)
        if not reason and gain() > 0:
            return stocks + gain()
        logger.info("The KV cache keeps vllm-ascend's size, since %s.", reason or no_room)
        return None

    def _why_no_trial(self) -> str | None:
        if import_module("vllm_ascend.utils").is_rc_device():
            return "the device shares the host's RAM"
        if self.model_runner.supports_mm_inputs and self.model_config.get_multimodal_config().skip_mm_profiling:
            return "--skip-mm-profiling leaves the encoder's memory unknown"
        return None

    def _try_the_worst_step(self) -> str | None:
        """Says why, if it fails."""
        assert self.device is not None
        npu = import_module("torch_npu").npu
        npu.empty_cache()
        free = npu.mem_get_info()[0]
        try:
            # vllm-ascend patches these layers when the worker is built.
            from vllm_ascend_cache.adapters.worker.worst_step import trial

            self._step = trial.run(self.vllm_config, self.device, self.peak_activation_memory)
            npu.empty_cache()
            self._left_by_the_trial = min(self._step.kept, max(0, free - npu.mem_get_info()[0]))
            return None
        except Exception as error:
            # The vendor's operators may raise anything.
            failure = f"the trial of the worst step failed with {type(error).__name__}: {error!s:.300}".rstrip(".")
        npu.empty_cache()
        return failure

    def _scratch_share(self) -> float:
        if not self.model_config.is_hybrid:
            return 0
        num_tensors = 2 * self.model_config.get_num_layers_by_block_type(self.parallel_config, "attention")
        return _COPIES_IN_A_CONVERSION / max(2, num_tensors)

    def _kv_bytes(self) -> int:
        """Layers may share their memory."""
        layers = self.vllm_config.compilation_config.static_forward_context
        groups = self.model_runner.kv_cache_config.kv_cache_groups
        tensors = tree_leaves([layers[name].kv_cache for group in groups for name in group.layer_names])
        storages = (tensor.untyped_storage() for tensor in tensors if isinstance(tensor, torch.Tensor))
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def _report(self, step: Step) -> None:
        """The graphs have been captured, so the free memory shows what they really take."""
        npu = import_module("torch_npu").npu
        npu.empty_cache()
        needed = step.total - step.graphs
        unused = npu.mem_get_info()[0] + self._left_by_the_trial - needed
        logger.info(
            "The KV cache takes %s on each chip, and %s stays unused in the largest step that was measured, of %s.",
            *map(gib, (self._kv_bytes(), max(0, unused), needed)),
        )
        if unused < 0:
            logger.warning("That step lacks %s, and would end the engine. Make the KV cache smaller.", gib(-unused))
