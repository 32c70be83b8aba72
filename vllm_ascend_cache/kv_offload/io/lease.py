"""An I/O thread's right to one host slot."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from vllm_ascend_cache.kv_offload.layout import Key


class Lease:
    """The scheduler can take it back at any time, except in the middle of a read or a write. Neither side waits.

    So a queued job pins nothing, and still runs while the engine is idle and the scheduler's thread is blocked.
    """

    __slots__ = ("_in_use", "_is_revoked", "key", "slot")

    def __init__(self, key: Key, slot: int) -> None:
        self.key = key
        self.slot = slot
        self._in_use = threading.Lock()
        self._is_revoked = False

    @contextmanager
    def borrowed(self) -> Iterator[bool]:
        """For an I/O thread. Yields whether it may touch the slot."""
        with self._in_use:
            yield not self._is_revoked

    def revoke(self) -> bool:
        """For the scheduler. True once no thread can touch the slot any more. After False, ask again later."""
        self._is_revoked = True
        return not self._in_use.locked()
