"""Fixes for MTP on the V1 310P model runner. Each has a test that fails once upstream no longer needs it."""

from copy import copy
from typing import TYPE_CHECKING, Any

import torch
from typing_extensions import override
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer

from vllm_ascend_cache.upstream import compat, patches
from vllm_ascend_cache.upstream.patches import overridden

if TYPE_CHECKING:
    from vllm_ascend._310p.model_runner_310p import NPUModelRunner310 as _Runner
    from vllm_ascend.spec_decode.llm_base_proposer import AscendSpecDecodeBaseProposer as _Proposer
else:
    _Runner = _Proposer = object


class DrafterFixes(_Runner):
    @override
    def initialize_kv_cache(self, kv_cache_config: KVCacheConfig, *args: Any, **kwargs: Any) -> None:
        super().initialize_kv_cache(kv_cache_config, *args, **kwargs)
        if isinstance(drafter := self.drafter, AscendSpecDecodeBaseProposer):
            # Stock assumes 128 tokens. Heads of 256 have 64, so every draft but the first went to the wrong KV slot.
            patches.replace(drafter, "kernel_block_size", self.input_batch.block_table[drafter.kv_cache_gid].block_size)
            if compat.is_before("0.30"):
                patches.recast(drafter, patches.with_mixins(drafter.__class__, _RejectedDraftsFix))


class AcceptedCountFixes(_Runner):
    """With async scheduling, counts of accepted drafts land in the runner's buffer, and 0.23.0 reads the batch's."""

    @override
    def _prepare_inputs(self, *args: Any, **kwargs: Any) -> object:
        if self.use_async_scheduling and self.num_accepted_tokens_event is not None:
            # Or a hybrid model would go on from the wrong recurrent state.
            self.num_accepted_tokens_event.synchronize()
            batch = self.input_batch
            batch.num_accepted_tokens_cpu[:] = self.num_accepted_tokens.np if batch.prev_req_id_to_index else 1
        return super()._prepare_inputs(*args, **kwargs)

    @override
    def _update_states_after_model_execute(self, *args: Any, **kwargs: Any) -> None:
        if not self.use_async_scheduling:
            return super()._update_states_after_model_execute(*args, **kwargs)
        # Or the state that is cached when an answer crosses into a new block would be the wrong one.
        with overridden(self.input_batch, "num_accepted_tokens_cpu", self.num_accepted_tokens.np):
            return super()._update_states_after_model_execute(*args, **kwargs)


class _RejectedDraftsFix(_Proposer):
    """Stock counts rejected drafts in the context of every draft but the first, and so reads unwritten slots."""

    _num_rejected: torch.Tensor | None = None

    @override
    def set_inputs_first_pass(self, *args: Any, num_rejected_tokens_gpu: torch.Tensor | None, **kwargs: Any) -> object:
        self._num_rejected = num_rejected_tokens_gpu
        return super().set_inputs_first_pass(*args, num_rejected_tokens_gpu=num_rejected_tokens_gpu, **kwargs)

    @override
    def attn_update_stack_num_spec_norm(
        self, index: int, layers: object, common: CommonAttentionMetadata, *args: Any, **kwargs: Any
    ) -> object:
        if self._num_rejected is not None:
            # A graph pads the batch.
            padding = (0, len(common.seq_lens) - len(self._num_rejected))
            common = copy(common)
            common.seq_lens = common.seq_lens - torch.nn.functional.pad(self._num_rejected.int(), padding)
            self._num_rejected = None
        return super().attn_update_stack_num_spec_norm(index, layers, common, *args, **kwargs)
