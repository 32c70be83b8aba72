"""What a client's id stands for, when a request sends the id without the media."""

import threading

from cachetools import LRUCache

from vllm_ascend_cache.multimodal.shared import SharedCache

_MOST_IDS = 1 << 16


class MediaIds:
    """Maps an id to the key of the media that last came with it. Any thread may call it.

    A shared entry cannot be replaced. So there, an id that has come with two different media stands for neither.
    """

    def __init__(self, shared: SharedCache | None = None) -> None:
        self._shared = shared
        self._own: LRUCache[str, str] = LRUCache(_MOST_IDS)
        self._lock = threading.Lock()

    def remember(self, name: str, key: str) -> None:
        if self._shared is None:
            with self._lock:
                self._own[name] = key
            return
        if name not in (found := self._shared.get_many([_reused(name), name])):
            self._shared.put_many({name: [memoryview(key.encode())]})
            # Another server may have been first.
            found = self._shared.get_many([name])
        if found.get(name) != key.encode() and _reused(name) not in found:
            self._shared.put_many({_reused(name): [memoryview(b"reused")]})

    def key_of(self, name: str) -> str | None:
        if self._shared is None:
            with self._lock:
                return self._own.get(name)
        # The first of them counts as the more recently used, so the mark outlasts the entry.
        found = self._shared.get_many([_reused(name), name])
        return bytes(found[name]).decode() if found.keys() == {name} else None


def _reused(name: str) -> str:
    return f"{name} reused"
