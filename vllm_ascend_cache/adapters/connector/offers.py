"""Which of a request's blocks to offer the tiers: those that the device's prefix cache has newly taken in."""

from dataclasses import dataclass

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock
from vllm.v1.request import Request

from vllm_ascend_cache.adapters.keys.whole_blocks import WholeBlocks
from vllm_ascend_cache.kv_offload.layout import Key, SlotLayout, key_of


@dataclass(slots=True)
class Offers:
    """For one request. They start again from its first block each time that it is admitted."""

    request: Request
    whole_blocks: WholeBlocks
    most_tokens: int
    # The blocks that it did not compute. They are offered too, since what follows is of no use in a tier without them.
    num_hit_blocks: int = 0
    num_offered: int = 0

    def take(self, num_blocks: int, pool: BlockPool, layout: SlotLayout) -> dict[Key, KVCacheBlock]:
        """Those among its first `num_blocks` that have not been offered yet, group by group.

        They come from the cache and not from the request's own table, so a block that has changed hands is never one.
        """
        by_group: list[dict[Key, KVCacheBlock]] = [{} for _ in layout.group_bytes]
        attention, hashes = layout.attention_groups, self.whole_blocks.hashes(self.request)
        for index in range(self.num_offered, min(num_blocks, self.most_tokens // layout.block_size, len(hashes))):
            if not (blocks := pool.get_cached_block(hashes[index], list(attention))):
                break
            self.num_offered = index + 1
            found = dict(zip(attention, blocks, strict=True))
            # The states before the one that it started from belong to other requests.
            for group in layout.state_groups if self.num_offered >= self.num_hit_blocks else ():
                if state := pool.get_cached_block(hashes[index], [group]):
                    found[group] = state[0]
            for group, block in found.items():
                by_group[group][key_of(hashes[index], group)] = block
        return {key: block for offered in by_group for key, block in offered.items()}

    def take_tail(self, pool: BlockPool, layout: SlotLayout) -> tuple[dict[Key, KVCacheBlock], Key | None]:
        """What its prompt has left inside a block, and the whole block before that. For the prompt's last step."""
        request, num_units = self.request, self.whole_blocks.num_units
        attention, states = list(layout.attention_groups), list(layout.state_groups)
        units = request.block_hashes[: min(request.num_prompt_tokens, self.most_tokens) // pool.hash_block_size]
        # With drafts, 0.30 keeps the states one unit earlier than the attention block.
        for end in (len(units), len(units) - 1):
            if end > num_units and end % num_units and (found := pool.get_cached_block(units[end - 1], states)):
                blocks = pool.get_cached_block(units[end - 1], attention) or pool.get_cached_block(units[-1], attention)
                keys, before = layout.keys_of([units[end - 1]]), units[end - end % num_units - 1]
                return dict(zip(keys, blocks + found, strict=True)) if blocks else {}, key_of(before, attention[0])
        return {}, None
