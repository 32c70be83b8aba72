"""What a block is to the tiers: its key, and the shape of the host slot that holds it."""

from typing import NamedTuple

# A block's hash, then the number of its group of layers. The same bytes as vLLM's `OffloadKey`.
Key = bytes


def key_of(block_hash: bytes, group: int) -> Key:
    return block_hash + group.to_bytes(4, "big")


def hash_of(key: Key) -> bytes:
    return key[:-4]


def group_of(key: Key) -> int:
    return int.from_bytes(key[-4:], "big")


class SlotLayout(NamedTuple):
    """One rank's share of a block. Every rank has the same.

    A slot is cut into lanes, each the size of one layer's K or V, and memory holds the first lane of every slot,
    then the second, and so on. Neighbouring blocks in neighbouring slots are then one copy for each lane.
    """

    block_size: int
    lane_bytes: int
    group_bytes: tuple[int, ...]
    # A prefix needs all its blocks of the other groups, but of these recurrent states only the last.
    state_groups: tuple[int, ...] = ()

    @property
    def attention_groups(self) -> tuple[int, ...]:
        return tuple(group for group in range(len(self.group_bytes)) if group not in self.state_groups)

    @property
    def slot_bytes(self) -> int:
        return -(-max(self.group_bytes) // self.lane_bytes) * self.lane_bytes

    def num_slots_for(self, num_blocks: int) -> int:
        return num_blocks * len(self.attention_groups) + len(self.state_groups)

    def num_blocks_in(self, num_slots: int) -> int:
        """The longest prefix that this many slots hold."""
        return max(0, num_slots - len(self.state_groups)) // len(self.attention_groups)
