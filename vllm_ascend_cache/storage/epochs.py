"""A namespace's epoch is part of every entry's name, so replacing it puts them all out of reach.

The epoch that a reset makes also says when the reset was. Other engines can then tell a reset, which they must follow,
from an epoch that a restarted store has lost.
"""

import secrets

from vllm_ascend_cache.storage.format import EPOCH_BYTES

_RESET_MAGIC = b"VACR"
_TIME_BYTES = 6


def new_epoch(reset_time: int = 0) -> bytes:
    """`reset_time` is in milliseconds since 1970, or 0 if no reset is the cause."""
    start = _RESET_MAGIC + reset_time.to_bytes(_TIME_BYTES, "big") if reset_time else b""
    return start + secrets.token_bytes(EPOCH_BYTES - len(start))


def reset_time_of(epoch: bytes | None) -> int:
    if epoch is None or not epoch.startswith(_RESET_MAGIC):
        return 0
    return int.from_bytes(epoch[len(_RESET_MAGIC) :][:_TIME_BYTES], "big")
