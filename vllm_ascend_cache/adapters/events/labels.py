"""Describes a request's blocks for events, or decides that they are not to be announced."""

import struct
from array import array
from collections.abc import Callable

from vllm.v1.core import block_pool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.keys import block_hashes, salts
from vllm_ascend_cache.adapters.keys.whole_blocks import WholeBlocks
from vllm_ascend_cache.kv_events.ledger import Key, Label, Medium
from vllm_ascend_cache.kv_offload.layout import group_of, hash_of, key_of
from vllm_ascend_cache.storage.tags import UNSALTED, Tag
from vllm_ascend_cache.upstream import compat

_NO_FIELDS: dict[str, object] = {}


class Labeller:
    """vllm-router reads only group 0, and knows a block by its tokens and its adapter's name alone.

    So for the router, the first group of full attention is called 0 and no other is announced. Nor is a block that
    has more in its hash, such as a salt or an image: the router would send other requests to it.
    """

    def __init__(self, manager: KVCacheManager, blocks: WholeBlocks, is_for_router: bool) -> None:
        self._pool = manager.block_pool
        self._blocks = blocks
        self._is_for_router = is_for_router
        self.tag_of: Callable[[Request], Tag] = lambda request: UNSALTED
        groups = manager.coordinator.single_type_managers
        attention = [index for index, group in enumerate(groups) if isinstance(group, FullAttentionManager)]
        # The number that events give to each group that is announced.
        self.group_numbers = {index: index for index in range(len(groups))}
        if is_for_router:
            self.group_numbers = {attention[0] if attention else 0: 0}

    def labels(self, request: Request, group: int, start: int, stop: int) -> list[Label]:
        """For the blocks from `start` to `stop`, or for as many of the first as are to be announced."""
        size, hashes = self._blocks.size, self._blocks.hashes(request)
        if group not in self.group_numbers:
            return []
        if self._is_for_router:
            stop = min(stop, _num_plain_tokens(request) // size)
        token_ids = request.all_token_ids[start * size : stop * size]
        # Twice as fast as giving `array` the list.
        tokens = array("i", struct.pack(f"{len(token_ids)}i", *token_ids))
        adapter = request.lora_request
        shared = {"lora_id": adapter and adapter.adapter_id, "lora_name": adapter and adapter.name}
        if not (self._is_for_router or compat.is_before("0.30")):
            shared["session_id"] = request.session_id
        suffix, tag = key_of(b"", group), self.tag_of(request)
        return [
            Label(
                position,
                hashes[position - 1] + suffix if position else None,
                tokens[(position - start) * size : (position - start + 1) * size],
                shared,
                _NO_FIELDS if self._is_for_router else self._fields_of(request, position * size, (position + 1) * size),
                tag,
            )
            for position in range(start, stop)
        ]

    def finder(self, request: Request, known: Medium) -> Callable[[Key], Label | None]:
        """For the tiers, which have only a block's key."""
        positions: dict[bytes, int] = {}

        def label_of(key: Key) -> Label | None:
            if label := known.labels.get(key):
                return label
            hashes = self._blocks.hashes(request)
            positions.update(zip(hashes[len(positions) :], range(len(positions), len(hashes)), strict=True))
            position = positions.get(hash_of(key))
            labels = [] if position is None else self.labels(request, group_of(key), position, position + 1)
            return labels[0] if labels else None

        return label_of

    def _fields_of(self, request: Request, start: int, end: int) -> dict[str, object]:
        """What vLLM's own `BlockStored` lists for the block with these tokens."""
        if compat.is_before("0.35"):
            return {"extra_keys": block_pool.generate_block_hash_extra_keys(request, start, end, 0)[0]}
        pool = self._pool
        keys = block_pool.to_event_extra_keys([pool.generate_event_extra_keys(request, start, end, 0)[0]])[0]  # type: ignore[index]
        lookahead = pool.get_lookahead_token_ids(request, end)
        return {"extra_keys": keys} | ({"lookahead_token_ids": lookahead} if pool.num_hash_lookahead_tokens else {})


def _num_plain_tokens(request: Request) -> int:
    if salts.has_salt_of_client(request) or request.prompt_embeds is not None or block_hashes.position_keys(request):
        return 0
    return min(item.mm_position.offset for item in request.mm_features) if request.mm_features else request.num_tokens
