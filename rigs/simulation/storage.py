"""A tier's storage in memory, which is slow, hangs or fails as it is told."""

from collections import Counter

from vllm_ascend_cache.storage.base import Entry, Unreachable
from vllm_ascend_cache.storage.epochs import new_epoch
from vllm_ascend_cache.storage.erasures import Erasures
from vllm_ascend_cache.storage.format import BLAKE3, Damaged, Header

FAULTS = ("slow", "stuck", "down", "flaky", "full")
_SECONDS_PER_CHECK = 0.05


def _fill(payload, data):
    for view in payload:
        view[:], data = data[: len(view)], data[len(view) :]


class SimulatedStorage:
    """A `StorageBackend`. Each call takes simulated time, and touches a slot both before that time and after it."""

    def __init__(self, runtime, rng, seconds_per_call=0.002, capacity=None):
        self.entries = {}
        self.epochs = {}
        self.tags = {}
        self.erased = Erasures()
        self.calls = Counter()
        self.seconds_per_call = seconds_per_call
        # One of `FAULTS`. It applies to the calls named in `faulty_calls`, or to all.
        self.fault = None
        self.faulty_calls = None
        # Is shown every entry that is written.
        self.on_write = lambda name, payload: None
        self._runtime = runtime
        self._rng = rng
        self._capacity = capacity

    def restart(self):
        """As a server that keeps nothing."""
        self.entries.clear()
        self.epochs.clear()
        self.erased = Erasures()

    def maintain(self):
        self._call("maintain")

    def epoch(self, namespace):
        self._call("epoch")
        return self.epochs.setdefault(namespace, new_epoch())

    def find_epoch(self, namespace):
        self._call("find_epoch")
        return self.epochs.get(namespace)

    def renew_epoch(self, namespace, reset_time=0):
        self._call("renew_epoch")
        self.epochs[namespace] = new_epoch(reset_time)

    def erasures(self):
        self._call("erasures")
        return self.erased

    def add_erasures(self, erasures):
        self._call("add_erasures")
        self.erased = self.erased.merged_with(erasures)

    def name_model(self, namespace, names):
        self._call("name_model")

    def prioritize(self, names, priority, ttl):
        self._call("prioritize")

    def scan(self):
        self._call("scan")
        yield [Entry(one.name, Header(one, 0, BLAKE3, self.tags.get(one)), 0) for one in self.entries]

    def remove(self, names):
        self._call("remove")
        for one in [one for one in self.entries if one.name in names]:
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
        if self._fault_in("write") == "full":
            raise OSError("the simulated storage is full")
        self.on_write(name, before)
        self.entries[name], self.tags[name] = b"".join(payload), tag
        self.on_write(name, self.entries[name])
        if self._capacity and len(self.entries) > self._capacity:
            del self.entries[self._rng.choice(list(self.entries))]

    def close(self):
        pass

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
