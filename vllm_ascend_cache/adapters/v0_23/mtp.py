"""Fixes for MTP on this line's 310P model runner. Each has a test that fails once upstream no longer needs it."""

from copy import copy
from functools import cache
from typing import Any

import torch
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm_ascend._310p.model_runner_310p import NPUModelRunner310

from vllm_ascend_cache.adapters.patches import overridden


class RunnerFixes(NPUModelRunner310):
    """With async scheduling, counts of accepted drafts land in the runner's buffer, and stock reads the batch's."""

    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig) -> None:
        super().initialize_kv_cache(kv_cache_config)
        drafter: Any = getattr(self, "drafter", None)
        if hasattr(drafter, "kernel_block_size"):
            # Stock assumes 128 tokens. Heads of 256 have 64, so every draft but the first went to the wrong KV slot.
            drafter.kernel_block_size = self.input_batch.block_table[drafter.kv_cache_gid].block_size
            drafter.__class__ = _without_rejected_drafts(drafter.__class__)

    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> Any:
        if self.use_async_scheduling and self.num_accepted_tokens_event is not None:
            # Or a hybrid model would go on from the wrong recurrent state.
            self.num_accepted_tokens_event.synchronize()
            batch = self.input_batch
            batch.num_accepted_tokens_cpu[:] = self.num_accepted_tokens.np if batch.prev_req_id_to_index else 1
        return super()._prepare_inputs(*args, **kwargs)

    def _update_states_after_model_execute(self, *args: Any, **kwargs: Any) -> None:
        if not self.use_async_scheduling:
            return super()._update_states_after_model_execute(*args, **kwargs)
        # Or the state that is cached when an answer crosses into a new block would be the wrong one.
        with overridden(self.input_batch, "num_accepted_tokens_cpu", self.num_accepted_tokens.np):
            return super()._update_states_after_model_execute(*args, **kwargs)


@cache
def _without_rejected_drafts(stock: Any) -> type:
    class Drafter(stock):
        """Stock counts rejected drafts in the context of every draft but the first, and so reads unwritten slots."""

        _num_rejected: torch.Tensor | None = None

        def set_inputs_first_pass(self, *args: Any, num_rejected_tokens_gpu: torch.Tensor | None, **kwargs: Any) -> Any:
            self._num_rejected = num_rejected_tokens_gpu
            return super().set_inputs_first_pass(*args, num_rejected_tokens_gpu=num_rejected_tokens_gpu, **kwargs)

        def attn_update_stack_num_spec_norm(
            self, index: int, layers: Any, common: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if self._num_rejected is not None:
                # A graph pads the batch.
                padding = (0, len(common.seq_lens) - len(self._num_rejected))
                common = copy(common)
                common.seq_lens = common.seq_lens - torch.nn.functional.pad(self._num_rejected.int(), padding)
                self._num_rejected = None
            return super().attn_update_stack_num_spec_norm(index, layers, common, *args, **kwargs)

    return Drafter
