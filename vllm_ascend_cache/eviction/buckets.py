"""Keys set aside in numbered buckets."""

from collections import OrderedDict
from typing import Generic

from vllm_ascend_cache.eviction.order import Key


class PriorityBuckets(Generic[Key]):
    """Keys leave from the lowest bucket, and from one bucket in the order of their arrival."""

    def __init__(self) -> None:
        self.bucket_of: dict[Key, int] = {}
        self._buckets: dict[int, OrderedDict[Key, None]] = {}

    def put(self, key: Key, bucket: int) -> None:
        """Add or move `key`. One that is in this bucket already keeps its place."""
        if self.bucket_of.get(key) != bucket:
            self.remove(key)
            self.bucket_of[key] = bucket
            self._buckets.setdefault(bucket, OrderedDict())[key] = None

    def remove(self, key: Key) -> bool:
        bucket = self.bucket_of.pop(key, None)
        if bucket is None:
            return False
        del self._buckets[bucket][key]
        if not self._buckets[bucket]:
            del self._buckets[bucket]
        return True

    def has(self, bucket: int) -> bool:
        return bucket in self._buckets

    def first(self) -> Key:
        return next(iter(self._buckets[min(self._buckets)]))
