"""Keys set aside on numbered shelves."""

from collections import OrderedDict
from typing import Generic

from vllm_ascend_cache.blocks.retention.order import Key


class Shelves(Generic[Key]):
    """Keys leave from the lowest shelf, and from one shelf in the order of their arrival."""

    def __init__(self) -> None:
        self.shelf_of: dict[Key, int] = {}
        self._shelves: dict[int, OrderedDict[Key, None]] = {}

    def put(self, key: Key, shelf: int) -> None:
        """Add or move `key`. One that is on this shelf already keeps its place."""
        if self.shelf_of.get(key) != shelf:
            self.remove(key)
            self.shelf_of[key] = shelf
            self._shelves.setdefault(shelf, OrderedDict())[key] = None

    def remove(self, key: Key) -> bool:
        shelf = self.shelf_of.pop(key, None)
        if shelf is None:
            return False
        del self._shelves[shelf][key]
        if not self._shelves[shelf]:
            del self._shelves[shelf]
        return True

    def has(self, shelf: int) -> bool:
        return shelf in self._shelves

    def first(self) -> Key:
        return next(iter(self._shelves[min(self._shelves)]))
