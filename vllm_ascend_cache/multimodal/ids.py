"""What a client's id stands for, when a request sends the id without the media."""

import threading

from cachetools import LRUCache

from vllm_ascend_cache.multimodal.owners import Access, Owner
from vllm_ascend_cache.multimodal.shared import SharedCache
from vllm_ascend_cache.storage.erasures import Erasures

# Begins a client's id once it has been scoped, and the key of the item that came with it.
CLIENT_ID = "id-"
_MOST_IDS = 1 << 16


class MediaIds:
    """Maps an owner's id to the key of the media that last came with it. Any thread may call it.

    A shared entry cannot be replaced. So there, an id that has come with two different media stands for neither.
    """

    def __init__(self, shared: SharedCache | None = None) -> None:
        self._shared = shared
        self._own: LRUCache[tuple[Owner, str], str] = LRUCache(_MOST_IDS)
        self._lock = threading.Lock()

    def remember(self, access: Access, name: str, key: str) -> None:
        """Also for a request that may not hit, or the id would later stand for older media."""
        if not access.stores:
            return
        owner = access.owner
        if self._shared is None:
            with self._lock:
                self._own[owner, name] = key
            return
        name = access.shared_key(name, is_from_an_id=True)
        if name not in (found := self._shared.get_many([_reused(name), name], owner)):
            self._shared.put_many({name: [memoryview(key.encode())]}, owner)
            # Another server may have been first.
            found = self._shared.get_many([name], owner)
        if found.get(name) != key.encode() and _reused(name) not in found:
            self._shared.put_many({_reused(name): [memoryview(b"reused")]}, owner)

    def key_of(self, access: Access, name: str) -> str | None:
        if not access.hits:
            return None
        if self._shared is None:
            with self._lock:
                return self._own.get((access.owner, name))
        name = access.shared_key(name, is_from_an_id=True)
        # The first of them counts as the more recently used, so the mark outlasts the entry.
        found = self._shared.get_many([_reused(name), name], access.owner)
        return bytes(found[name]).decode() if found.keys() == {name} else None

    def drop_erased(self, erasures: Erasures) -> None:
        with self._lock:
            for entry in [(owner, name) for owner, name in self._own if owner.is_erased(erasures)]:
                del self._own[entry]


def _reused(name: str) -> str:
    return f"{name} reused"
