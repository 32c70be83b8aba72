"""One attention layer of each shape, with a full batch at the longest context."""

from collections.abc import Callable
from copy import copy
from functools import partial
from importlib import import_module
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention as AttentionLayer
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.utils.math_utils import cdiv
from vllm_ascend._310p.attention.attention_mask import AttentionMaskBuilder310
from vllm_ascend._310p.attention.attention_v1 import AscendAttentionBackendImpl310
from vllm_ascend._310p.ops.fla.chunk_gated_delta_rule import chunk_gated_delta_rule_310
from vllm_ascend.attention.attention_v1 import AscendAttentionState

from vllm_ascend_cache.kv_offload.worker.copier import FRACTAL_NZ

# Paged attention takes blocks of 128 tokens only with heads of up to this size.
_LARGEST_HEAD_OF_A_LONG_BLOCK = 128


class Attention:
    """The drafter's layers count too."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        self._config, self._device = config, device
        self._length = config.model_config.max_model_len
        self._zeros = partial(torch.zeros, dtype=torch.float16, device=device)
        self._backends: dict[tuple[int, ...], Any] = {}
        self._recurrent_shapes: set[tuple[int, int, int, int]] = set()
        layers: dict[str, Any] = get_layers_from_vllm_config(config, AttentionLayerBase)  # type: ignore[type-abstract]
        for layer in layers.values():
            if isinstance(layer, AttentionLayer) and isinstance(backend := layer.impl, AscendAttentionBackendImpl310):
                self._backends[backend.num_heads, backend.num_kv_heads, backend.head_size] = backend
            elif hasattr(layer, "num_v_heads"):
                heads = layer.num_k_heads // layer.tp_size, layer.num_v_heads // layer.tp_size
                self._recurrent_shapes.add((*heads, layer.head_k_dim, layer.head_v_dim))
            else:
                raise NotImplementedError(f"there is no trial for a layer of the kind {type(layer).__name__}")

    def prefills(self) -> list[Callable[[], object]]:
        """A workspace may grow with the longest chunk, or with the number of chunks."""
        scheduler = self._config.scheduler_config
        num_requests = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens)
        num_tokens = min(scheduler.max_num_batched_tokens, num_requests * self._length)
        one_long = [min(num_tokens - num_requests + 1, self._length)] + [1] * (num_requests - 1)
        all_equal = [num_tokens // num_requests] * num_requests
        return [
            partial(self._attend, AscendAttentionState.PrefillNoCache, one_long, one_long),
            partial(self._attend, AscendAttentionState.ChunkedPrefill, one_long, [self._length] * num_requests),
            partial(self._attend, AscendAttentionState.ChunkedPrefill, all_equal, [self._length] * num_requests),
            partial(self._recur, one_long),
        ]

    def decode(self) -> None:
        num_requests, speculation = self._config.scheduler_config.max_num_seqs, self._config.speculative_config
        state = AscendAttentionState.SpecDecoding if speculation else AscendAttentionState.DecodeOnly
        width = 1 + (speculation.num_speculative_tokens if speculation else 0)
        self._attend(state, [width] * num_requests, [self._length] * num_requests)

    def close(self) -> None:
        """An older torch_npu needs a mask of the length squared, and `--max-model-len -1` may yet shorten that."""
        AttentionMaskBuilder310.chunked_prefill_attn_mask = None

    def _attend(self, state: AscendAttentionState, query_lens: list[int], context_lens: list[int]) -> object:
        """Through vllm-ascend's own code. Every place in the block table names one block of zeros."""
        masks = AttentionMaskBuilder310(self._device, self._length)
        has_no_context, num_tokens = state == AscendAttentionState.PrefillNoCache, sum(query_lens)
        mask = masks.get_attention_mask(True, self._config.model_config) if has_no_context else None
        for backend in map(copy, self._backends.values()):
            is_long = backend.head_size <= _LARGEST_HEAD_OF_A_LONG_BLOCK and self._config.cache_config.block_size != 64
            block_size = 128 if is_long else 64
            shape = 1, backend.num_kv_heads * backend.head_size // 16, block_size, 16
            backend.key_cache, backend.value_cache = self._block(shape), self._block(shape)
            table = self._zeros(len(query_lens), cdiv(self._length, block_size), dtype=torch.int32)
            metadata: Any = SimpleNamespace(
                attn_state=state,
                attn_mask=mask,
                num_actual_tokens=num_tokens,
                query_lens_cpu=torch.tensor(query_lens, dtype=torch.int32),
                query_start_loc=torch.tensor([0, *accumulate(query_lens)], dtype=torch.int32),
                seq_lens=torch.tensor(context_lens, dtype=torch.int32, device=None if has_no_context else self._device),
                block_tables=table,
            )
            query = self._zeros(num_tokens, backend.num_heads, backend.head_size)
            key = self._zeros(num_tokens, backend.num_kv_heads, backend.head_size)
            backend.forward_impl(query, key, key.clone(), None, metadata, torch.empty_like(query))
        return masks

    def _block(self, shape: tuple[int, ...]) -> torch.Tensor:
        empty = import_module("torch_npu").empty_with_format
        return empty(size=shape, dtype=torch.float16, device=self._device, acl_format=FRACTAL_NZ).zero_()

    def _recur(self, query_lens: list[int]) -> None:
        """A hybrid model's linear attention. Its context takes no room, but each request's state does."""
        num_tokens = sum(query_lens)
        for num_k_heads, num_v_heads, k_size, v_size in self._recurrent_shapes:
            chunk_gated_delta_rule_310(
                q=self._zeros(1, num_tokens, num_k_heads, k_size),
                k=self._zeros(1, num_tokens, num_k_heads, k_size),
                v=self._zeros(1, num_tokens, num_v_heads, v_size),
                g=self._zeros(1, num_tokens, num_v_heads, dtype=torch.float32),
                beta=self._zeros(1, num_tokens, num_v_heads),
                initial_state=self._zeros(len(query_lens), num_v_heads, v_size, k_size),
                output_final_state=True,
                cu_seqlens=torch.tensor([0, *accumulate(query_lens)], dtype=torch.int32, device=self._device),
                use_qk_l2norm_in_kernel=True,
            )
