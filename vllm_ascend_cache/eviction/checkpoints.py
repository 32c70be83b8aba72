"""Where a hybrid model's recurrent state is worth keeping. The server and replay both ask here."""

from typing import NamedTuple


class CheckpointRule(NamedTuple):
    """A hit must end at a state, and a state takes the room of several blocks. So few are kept.

    A position is a number of blocks from the start of the prompt. A checkpoint is a position at which a prefill chunk
    must end, and whose state is ranked with its prefix. Any other state is transient, and is evicted first.
    """

    block_size: int
    # With MTP, one release line hashes each block together with the token after it.
    num_lookahead_tokens: int = 0
    # Another gives up the last block that matches.
    num_dropped_blocks: int = 0

    def checkpoints(
        self, num_prompt_tokens: int, num_hit_blocks: int, num_known_blocks: int, is_pinned: bool = False
    ) -> frozenset[int]:
        """`num_known_blocks` is how far some earlier request is known to have had the same prefix."""
        # A longer prompt can match every full block. The same prompt again must compute its last token.
        for_longer = (num_prompt_tokens - self.num_lookahead_tokens) // self.block_size
        for_same = min(for_longer, (num_prompt_tokens - 1) // self.block_size)
        matches = {for_longer, for_same, min(num_known_blocks, for_longer)}
        if is_pinned:
            # A chat template closes the pinned text with tokens that others lack, and those may fill a block.
            matches.add(for_longer - 1)
        positions = {match - self.num_dropped_blocks for match in matches} | {num_hit_blocks}
        return frozenset(position for position in positions if position >= max(1, num_hit_blocks))


def end_of_chunk(checkpoints: frozenset[int], block_size: int, start: int, end: int) -> int:
    """In tokens. A chunk leaves a state only where it ends, so it stops at the first checkpoint on its way."""
    return min((stop for position in checkpoints if start < (stop := position * block_size) < end), default=end)
