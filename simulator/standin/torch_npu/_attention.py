"""Attention and the KV cache.

A cache is [blocks, kv_heads * head_size / 16, block_size, 16]: in the NZ layout, a [rows, columns] matrix is
stored as [columns / 16, rows, 16].
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ._host import computed, on_host, spans, stored, wide_dtype

# An operator's workspace holds the float32 scores of this many queries. A card's formula is not known.
_QUERIES_AT_ONCE = 512


def _take_workspace(query: Tensor, num_heads: int, context_lens: Tensor) -> None:
    """As in torch_npu, it comes from PyTorch's allocator, and is free again once the operator is launched."""
    num_scores = min(len(query), _QUERIES_AT_ONCE) * max(context_lens.tolist(), default=0)
    torch.empty(num_heads * num_scores, dtype=torch.float32, device="npu")


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    causal: bool,
    scale: float,
    num_heads: int,
    num_kv_heads: int,
    out: Tensor,
) -> None:
    """One sequence, tokens first. With `causal`, the queries are its last tokens."""
    if len(query) == 0 or len(key) == 0:  # A row that only pads a graph's batch. NaN shows if it reaches a real one.
        computed(out, out.new_full((), torch.nan))
        return
    q = query.reshape(len(query), num_heads, -1).transpose(0, 1).to(wide_dtype())
    k, v = (x.reshape(len(x), num_kv_heads, -1).transpose(0, 1).to(wide_dtype()) for x in (key, value))
    visible = torch.ones(len(query), len(key), dtype=torch.bool).tril(len(key) - len(query)) if causal else None
    result = F.scaled_dot_product_attention(q[None], k[None], v[None], visible, scale=scale, enable_gqa=True)
    computed(out, result[0].transpose(0, 1).reshape(out.shape))


def _cached(cache: Tensor, block_ids: Tensor, length: int) -> Tensor:
    blocks = cache.index_select(0, block_ids[: -(-length // cache.shape[2])])
    return blocks.transpose(1, 2).flatten(2).flatten(0, 1)[:length]


@on_host
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    used = slot_indices >= 0
    slots, block_size = slot_indices[used], key_cache.shape[2]
    blocks = slots // block_size
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[blocks, :, slots % block_size] = new.reshape(len(new), -1, 16)[used]
        for block in set(blocks.tolist()):
            stored(cache[block])


@on_host
def _npu_flash_attention_v3(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    mask_type: int = 3,
    out: Tensor,
) -> None:
    """Whole prompts. The mask is a 2048 x 2048 NZ tile, either causal or all zeros."""
    assert mask_type == 3 and mask.shape == (1, 128, 2048, 16)
    causal = bool(mask[0, 0, 0, 1])
    _take_workspace(query, num_heads, seq_len)
    for s in spans(seq_len):
        _attend(query[s], key[s], value[s], causal, scale_value, num_heads, num_kv_heads, out[s])


@on_host
def _npu_flash_attention_unpad_v2(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    seq_len: Tensor,
    scale_value: float,
    num_heads: int,
    num_kv_heads: int,
    *,
    kernel_type: int = 0,
    out: Tensor,
) -> None:
    """Vision encoders: no mask."""
    _take_workspace(query, num_heads, seq_len)
    for s in spans(seq_len):
        _attend(query[s], key[s], value[s], False, scale_value, num_heads, num_kv_heads, out[s])


@on_host
def _npu_paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    block_table: Tensor,
    context_lens: Tensor,
    out: Tensor,
) -> None:
    """One new token for each request."""
    _take_workspace(query, num_heads, context_lens)
    for i, length in enumerate(context_lens.tolist()):
        key, value = (_cached(cache, block_table[i], length) for cache in (key_cache, value_cache))
        _attend(query[i : i + 1], key, value, False, scale_value, num_heads, num_kv_heads, out[i : i + 1])


@on_host
def _npu_paged_attention_splitfuse_v2(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_table: Tensor,
    context_lens: Tensor,
    mask: Tensor,
    seq_len: Tensor,
    num_kv_heads: int,
    num_heads: int,
    scale_value: float,
    *,
    mask_type: int = 5,
    out: Tensor,
) -> None:
    """Any number of new tokens for each request. The mask is a causal 2048 x 2048 tile."""
    assert mask_type == 5 and mask.shape == (2048, 2048)
    _take_workspace(query, num_heads, context_lens)
    for s, block_ids, length in zip(spans(seq_len), block_table, context_lens.tolist(), strict=False):
        key, value = (_cached(cache, block_ids, length) for cache in (key_cache, value_cache))
        _attend(query[s], key, value, True, scale_value, num_heads, num_kv_heads, out[s])
