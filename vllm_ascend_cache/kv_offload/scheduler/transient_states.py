"""Which of the recurrent states that one request stores are worth their room in the tiers."""

from collections.abc import Collection, Container, Iterable

from vllm_ascend_cache.kv_offload.layout import Key, SlotLayout, group_of, hash_of
from vllm_ascend_cache.kv_offload.scheduler.host import HostBlock

# A transient state goes to a disk or a store once this many times its bytes of attention blocks have gone without one.
SPACING = 6


class TransientStates:
    """A state that is not at a checkpoint is a transient one: a chunk or an answer happened to reach its position.

    The request holds on to the latest, from which it would resume after a preemption. A few are written to the
    secondary tiers, for a later prompt that shares only a part. The others are evicted first.
    """

    def __init__(self, layout: SlotLayout) -> None:
        # The hashes of the blocks that end at the request's checkpoints. None if every state is to be kept.
        self.checkpoints: Container[bytes] | None = None
        self._layout = layout
        self._spacing = SPACING * sum(layout.group_bytes[group] for group in layout.state_groups)
        self._bytes_without_state = 0
        self._latest: bytes | None = None
        self._to_write: set[bytes] = set()
        self._unwritten: list[HostBlock] = []

    def includes(self, key: Key) -> bool:
        is_state = group_of(key) in self._layout.state_groups
        return is_state and self.checkpoints is not None and hash_of(key) not in self.checkpoints

    def add(self, blocks: Collection[HostBlock]) -> None:
        """The request is about to store these."""
        state_groups, group_bytes = self._layout.state_groups, self._layout.group_bytes
        if not state_groups:
            return
        groups = [group_of(block.key) for block in blocks]
        self._bytes_without_state += sum(group_bytes[group] for group in groups if group not in state_groups)
        for block in (block for block, group in zip(blocks, groups, strict=True) if group in state_groups):
            block.is_transient, self._latest = self.includes(block.key), hash_of(block.key)
            if not block.is_transient or self._bytes_without_state >= self._spacing:
                self._to_write.add(self._latest)
                self._bytes_without_state = 0
            if self._latest not in self._to_write:
                self._unwritten.append(block)

    def to_write(self, blocks: Iterable[HostBlock]) -> list[HostBlock]:
        return [block for block in blocks if not block.is_transient or hash_of(block.key) in self._to_write]

    def take_overtaken(self, storing: Container[Key]) -> list[HostBlock]:
        """Those that the request has no more use for, and is not copying."""
        overtaken = [one for one in self._unwritten if hash_of(one.key) != self._latest and one.key not in storing]
        self._unwritten = [block for block in self._unwritten if block not in overtaken]
        return [block for block in overtaken if block.is_transient]

    def keep_latest(self, blocks: Iterable[HostBlock], resumable: Container[bytes]) -> None:
        """The request has ended. Its last state stays, if another request may go on from there."""
        for block in blocks if self._latest and self._latest in resumable else ():
            block.is_transient &= hash_of(block.key) != self._latest
