"""A tier's storage in memory, which is slow, hangs or fails as it is told."""

from collections import Counter

from vllm_ascend_cache.storage import erasing
from vllm_ascend_cache.storage.base import Entry, StorageBackend, Unreachable, Usage
from vllm_ascend_cache.storage.blobs import Blob
from vllm_ascend_cache.storage.erasures import Erasures, row_of_model
from vllm_ascend_cache.storage.format import BLAKE3, Damaged, Header
from vllm_ascend_cache.storage.records import Records

FAULTS = ("slow", "stuck", "down", "flaky", "full")
_SECONDS_PER_CHECK = 0.05


def _fill(payload, data):
    for view in payload:
        view[:], data = data[: len(view)], data[len(view) :]


class _Blobs:
    def __init__(self, contents, call=lambda name: None):
        self._contents, self._call = contents, call

    def read(self, blob, limit=None):
        self._call(f"read {blob.kind}")
        return self._contents.get(blob, b"")

    def update(self, blob, change):
        self._call(f"update {blob.kind}")
        self._contents[blob] = change(self._contents.get(blob, b""))
        return self._contents[blob]

    def remove(self, blob):
        self._call(f"remove {blob.kind}")
        self._contents.pop(blob, None)

    def namespaces(self):
        return {blob.namespace for blob in self._contents if blob.namespace}


class SimulatedStorage(StorageBackend):
    """Each call takes simulated time, and touches a slot both before that time and after it."""

    def __init__(self, runtime, rng, seconds_per_call=0.002, capacity=None):
        self.entries, self.tags, self.blobs = {}, {}, {}
        super().__init__(_Blobs(self.blobs, self._call))
        # As a host sees them that has no fault and needs no time.
        self.records = Records(_Blobs(self.blobs))
        self.calls = Counter()
        self.seconds_per_call = seconds_per_call
        # One of `FAULTS`. It applies to the calls named in `faulty_calls`, or to all.
        self.fault = None
        self.faulty_calls = None
        # With this many entries or more, it refuses every write, also of a record.
        self.full_at = None
        self._server = self
        # Is shown every entry that is written.
        self.on_write = lambda name, payload: None
        self._runtime = runtime
        self._rng = rng
        self._capacity = capacity

    def another_client(self):
        """The same contents, with faults of its own."""
        client = SimulatedStorage(self._runtime, self._rng, self.seconds_per_call)
        client.entries, client.tags, client.blobs, client._server = self.entries, self.tags, self.blobs, self
        Records.__init__(client, _Blobs(self.blobs, client._call))
        return client

    @property
    def epochs(self):
        return {blob.namespace: epoch for blob, epoch in self.blobs.items() if blob.kind == "epoch"}

    def restart(self):
        """As a server that keeps nothing."""
        self.entries.clear()
        self.blobs.clear()

    def announce(self, tenants=(), namespaces=()):
        """What `store clear` does before it removes the bytes."""
        time = self.records.erasures().time_after(self._runtime.unix_time())
        erasure = Erasures(dict.fromkeys([*tenants, *map(row_of_model, namespaces)], time))
        erasing.announce(self.records, erasure, namespaces)
        self.blobs.pop(Blob("sweep"))

    def maintain(self):
        self._call("maintain")

    def prioritize(self, names, priority, ttl):
        self._call("prioritize")

    def scan(self, with_times=False):
        self._call("scan")
        yield [Entry(one.name, Header(one, 0, BLAKE3, self.tags.get(one)), 0) for one in self.entries]

    def remove(self, names):
        self._call("remove")
        for one in [one for one in self.entries if one.name in names] if names else ():
            del self.entries[one]

    def contains(self, names):
        self._call("contains")
        return [name in self.entries for name in names]

    def refresh(self, names):
        self._call("refresh")
        return [name in self.entries for name in names]

    def read_into(self, name, payload):
        _fill(payload, b"\xff" * sum(map(len, payload)))
        self._call("read_into")
        if name not in self.entries:
            return False
        if self._fault_in("read_into") == "flaky" and self._rng.random() < 0.2:
            del self.entries[name]
            raise Damaged("a simulated bit has flipped")
        _fill(payload, self.entries[name])
        return True

    def write(self, name, payload, tag=None):
        before = b"".join(payload)
        self._call("write")
        self.on_write(name, before)
        self.entries[name], self.tags[name] = b"".join(payload), tag
        self.on_write(name, self.entries[name])
        if self._capacity and len(self.entries) > self._capacity:
            del self.entries[self._rng.choice(list(self.entries))]

    def close(self):
        pass

    def usage(self):
        return Usage(len(self.entries), sum(map(len, self.entries.values())))

    def verify(self):
        return ((one.name, None) for one in self.entries)

    def clear(self):
        usage = self.usage()
        self.entries.clear()
        return usage

    def _fault_in(self, call):
        return self.fault if self.faulty_calls is None or call in self.faulty_calls else None

    def _call(self, call):
        self.calls[call] += 1
        slowness = 50 if self._fault_in(call) == "slow" else 1
        self._runtime.sleep(slowness * self.seconds_per_call * self._rng.uniform(0.2, 1.8))
        while self._fault_in(call) == "stuck":
            self._runtime.sleep(_SECONDS_PER_CHECK)
        if self._fault_in(call) == "down":
            raise Unreachable("the simulated storage is down")
        if self._fault_in(call) == "flaky" and self._rng.random() < 0.1:
            raise OSError("a simulated call has failed")
        full_at = self._server.full_at
        is_full = self._fault_in(call) == "full" or (full_at is not None and len(self.entries) >= full_at)
        if is_full and call.startswith(("write", "update")):
            raise OSError("the simulated storage is full")
