"""Sizes the KV cache. The stock 310P worker gives it half of the memory that is left, whatever the flags say."""

from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, cast

import torch
from typing_extensions import override

from vllm_ascend_cache import settings
from vllm_ascend_cache.common.log import logger
from vllm_ascend_cache.common.sizes import gib
from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.penalties import TokenCounts
from vllm_ascend_cache.sampling.rows import Options, Row
from vllm_ascend_cache.scheduling import kv_budget
from vllm_ascend_cache.upstream import compat

if TYPE_CHECKING:
    from vllm_ascend._310p.worker_310p import NPUWorker310 as _Worker
else:
    _Worker = object

# Writing a slice of a FRACTAL_NZ tensor, as stock does for a hybrid model, keeps this many copies of all of it.
_COPIES_IN_A_CONVERSION = 2


class SizingWorker(_Worker):
    _step_bytes = 0

    @override
    def determine_available_memory(self) -> int:
        halved = super().determine_available_memory()
        self._step_bytes = self.peak_activation_memory
        asked, margin = self.cache_config.kv_cache_memory_bytes, settings.current().kv_margin
        # From 0.30 on, the worker shrinks its budget where groups of layers cannot share their tensors.
        scale = 1 if compat.is_before("0.30") else self._scale_kv_cache_memory_for_multi_group(1 << 40) / (1 << 40)
        # The penalties' token counts stay on the device from step to step.
        counts = TokenCounts.num_bytes(self._max_rows(), self.model_config.get_vocab_size())
        if asked is None and margin is None:
            self._step_bytes += counts
            self.available_kv_cache_memory_bytes = int(halved - scale * counts / 2)
            return self.available_kv_cache_memory_bytes

        # Stock's profile has the largest batch, but neither attention nor the sampler.
        unprofiled = _peak_of(self._make_masks) + _peak_of(self._sample) + counts
        self._step_bytes += unprofiled
        allowed = int(2 * halved / scale) - unprofiled
        free = allowed + int(self.init_snapshot.free_memory - self.requested_memory)
        memory = kv_budget.Memory(allowed, free, self._scratch_share())
        num_bytes = kv_budget.all_but(margin or 0, memory) if asked is None else kv_budget.as_asked(asked, memory)
        # vLLM budgets one tensor for a hybrid model's attention and states. The 310P runners allocate one for each.
        allocated_per_byte = 2 if self.model_config.is_hybrid and scale == 1 else 1 / scale
        self.available_kv_cache_memory_bytes = int(num_bytes / allocated_per_byte)
        return self.available_kv_cache_memory_bytes

    @override
    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        npu = import_module("torch_npu").npu
        before = npu.memory_allocated()
        super().initialize_from_config(*args, **kwargs)
        if self.rank or self.cache_config.num_gpu_blocks_override is not None:
            return
        is_stock = self.cache_config.kv_cache_memory_bytes is None and settings.current().kv_margin is None
        advice = f" To use it for KV, set {settings.variable('kv_margin')}=2GiB or --kv-cache-memory-bytes."
        logger.info(
            "The KV cache takes %s on each chip, and %s stays unused in the largest step that was measured.%s",
            gib(npu.memory_allocated() - before),
            gib(max(0, npu.mem_get_info()[0] - self._step_bytes)),
            advice if is_stock else "",
        )

    def _make_masks(self) -> None:
        """For a whole batch at the end of the longest prompt. Older torch_npu has no compressed masks."""
        from vllm_ascend._310p.attention.attention_mask import AttentionMaskBuilder310

        length, device = self.model_config.max_model_len, cast(torch.device, self.device)
        builder = AttentionMaskBuilder310(device, length)
        builder.get_attention_mask(True, self.model_config)
        if not builder.support_compressed_mask:
            query = torch.tensor([0, min(length, self.scheduler_config.max_num_batched_tokens)])
            chunk = SimpleNamespace(query_start_loc=query, seq_lens=torch.tensor([length]))
            builder.get_splitfuse_mask(chunk, device)  # type: ignore[arg-type]

    def _max_rows(self) -> int:
        speculation = self.vllm_config.speculative_config
        return self.scheduler_config.max_num_seqs * (1 + (speculation.num_speculative_tokens if speculation else 0))

    def _sample(self) -> None:
        """Every row has a bias and a penalty of its own, takes a full sort, and reports logprobs."""
        num_rows = self._max_rows()
        logits = torch.zeros(num_rows, self.model_config.get_vocab_size(), dtype=torch.float16, device=self.device)
        options = Options(top_p=0.99, min_p=0.01, logprobs=1, repetition_penalty=2, allowed_token_ids=[0, 1])
        rows = [Row(options._replace(logit_bias={0: 1}), None, 0, request=index) for index in range(num_rows)]
        inputs = torch.zeros(num_rows, dtype=torch.int32, device=self.device)
        SamplerCore("processed_logprobs", True, lambda count: None).sample(logits, rows, inputs=lambda: inputs)

    def _scratch_share(self) -> float:
        if not self.model_config.is_hybrid:
            return 0
        num_tensors = 2 * self.model_config.get_num_layers_by_block_type(self.parallel_config, "attention")
        return _COPIES_IN_A_CONVERSION / max(2, num_tensors)


def _peak_of(action: Callable[[], None]) -> int:
    npu = import_module("torch_npu").npu
    npu.reset_peak_memory_stats()
    before = npu.memory_allocated()
    with torch.inference_mode():
        action()
    peak = npu.max_memory_allocated()
    npu.empty_cache()
    return peak - before
