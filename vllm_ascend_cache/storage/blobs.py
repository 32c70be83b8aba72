"""The small named values that a disk or a store keeps beside its entries. `records.py` gives them their meaning."""

from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol


class Blob(NamedTuple):
    kind: Literal["epoch", "model", "erasures", "sweep"]
    # Empty for a blob of the whole storage.
    namespace: bytes = b""


class Blobs(Protocol):
    """Any call may block or raise OSError. An absent blob reads as empty."""

    def read(self, blob: Blob, limit: int | None = None) -> bytes:
        """With `limit`, the result may end after that many bytes."""

    def update(self, blob: Blob, change: Callable[[bytes], bytes]) -> bytes:
        """Replace its contents by what `change` makes of them, and return that.

        Of several processes that create a blob at once, only one sees it empty. No change of the erasures is lost.
        """

    def remove(self, blob: Blob) -> None:
        """Works on full storage too."""

    def namespaces(self) -> set[bytes]:
        """Those that have a blob."""
