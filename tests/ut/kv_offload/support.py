"""Tiers with no engine: the tests copy a block's bytes in and out of the slots themselves."""

import hashlib
import itertools
import threading
import time

from vllm_ascend_cache.eviction import RetentionPolicy
from vllm_ascend_cache.kv_offload.io.runtime import Runtime
from vllm_ascend_cache.kv_offload.layout import SlotLayout, group_of, key_of
from vllm_ascend_cache.kv_offload.region import Region
from vllm_ascend_cache.kv_offload.scheduler.manager import TierManager
from vllm_ascend_cache.kv_offload.scheduler.request_state import RequestTierState
from vllm_ascend_cache.kv_offload.tier_specs import TierSpec
from vllm_ascend_cache.metrics.publishing import Publisher
from vllm_ascend_cache.request_options import RequestOptions
from vllm_ascend_cache.storage.format import StorageKey

NAMESPACE = bytes(range(32))
DENSE = SlotLayout(block_size=16, lane_bytes=1024, group_bytes=(4096,))
# A state is no whole number of lanes.
HYBRID = SlotLayout(block_size=16, lane_bytes=1024, group_bytes=(3000, 3000, 4096), state_groups=(0, 1))


def chain(name, length):
    return [hashlib.sha256(f"{name} {index}".encode()).digest() for index in range(length)]


def contents(key, size):
    return hashlib.shake_128(key).digest(size)


def identity(number, epoch=bytes(16), namespace=NAMESPACE):
    return StorageKey(namespace, epoch, key_of(chain(number, 1)[0], 0))


def payload(of, size=4096, lane=1024):
    data = memoryview(bytearray(contents(of.key, size)))
    return [data[start : start + lane] for start in range(0, size, lane)]


def reads_back(store, of, size=4096, lane=1024):
    """False for a miss. Wrong bytes fail."""
    views = payload(identity("other"), size, lane)
    found = store.read_into(of, views)
    assert not found or b"".join(views) == contents(of.key, size)
    return found


class Gated:
    """A store whose chosen calls hang until `gate` is set."""

    def __init__(self, store, *names):
        self.gate, self.calls, self._store, self._names = threading.Event(), [], store, names

    def __getattr__(self, name):
        def call(*args):
            self.calls.append(name)
            if name in self._names:
                self.gate.wait()
            return getattr(self._store, name)(*args)

        return call


class Engine:
    def __init__(self, num_slots, *, layout=DENSE, ranks=1, timeout=5, policy="lru", runtime=None, **stores):
        """Each further keyword is a tier's name, with a store or with a store and its write rate."""
        self.layout = layout
        self.regions = [Region.create(layout, num_slots) for _ in range(ranks)]
        pairs = {name: one if isinstance(one, tuple) else (one, None) for name, one in stores.items()}
        specs = [TierSpec(name, store, None, rate) for name, (store, rate) in pairs.items()]
        retention = RetentionPolicy(policy, num_slots)
        self.tiers = TierManager(
            self.regions,
            specs,
            NAMESPACE,
            retention,
            timeout,
            lambda s: Publisher(s, None, "", 0),
            runtime or Runtime(),
        )
        self._sleep = runtime.sleep if runtime else time.sleep
        self._arrivals = itertools.count()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.tiers.close()

    def count(self, tier, name):
        groups = {"host": self.tiers.metrics} | {one.name: one.metrics for one in self.tiers.secondary}
        return groups[tier].values[name]

    def step(self):
        self._sleep(0.002)
        self.tiers.poll()

    def step_until(self, condition, seconds=60):
        deadline = self.tiers.runtime.now() + seconds
        self.tiers.poll()
        while not condition():
            assert self.tiers.runtime.now() < deadline, f"still false after {seconds} s"
            self.step()

    def begin(self, hashes, scheduling_priority=0, tag=None, publishes=False, **options):
        order = scheduling_priority, next(self._arrivals)
        session = RequestTierState(self.tiers, order, RequestOptions(**options), publishes)
        session.final_hashes, session.tag = hashes, tag
        session.begin([], is_full_hit=False)
        return session

    def load(self, session):
        """Returns the number of blocks. Wrong bytes fail."""
        keys = list(session.held)
        for key, slot in session.start_load().items() if keys else ():
            views = self._views(slot, key)
            assert b"".join(views) == contents(key, sum(map(len, views)))
        session.admitted()
        if keys:
            session.finish_load()
        return self.layout.num_blocks_in(len(keys))

    def start_store(self, session, hashes, states=(-1,)):
        keys = [key_of(one, group) for one in hashes for group in self.layout.attention_groups]
        keys += [key_of(hashes[index], group) for index in states for group in self.layout.state_groups]
        slots = session.start_store(keys)
        for key, slot in slots.items():
            views = self._views(slot, key)
            data = memoryview(contents(key, sum(map(len, views))))
            for view in views:
                view[:], data = data[: len(view)], data[len(view) :]
        return list(slots)

    def serve(self, hashes, store=True, promised=0, states=(-1,), **options):
        """One request from start to end. Returns how many blocks were restored."""
        self.tiers.poll()
        session = self.begin(hashes, **options)
        self.step_until(lambda: session.restore(hashes, promised))
        restored = self.load(session)
        if store:
            session.finish_store(self.start_store(session, hashes, states))
        session.finish()
        return restored

    def settle(self):
        host = self.tiers.host
        self.step_until(lambda: not self.tiers.is_writing and host.num_unpinned_slots == host.num_slots)
        assert not self.tiers.prefetches.queue.num_pinned and len(host) + len(host._free) == host.num_slots

    def _views(self, slot, key):
        return [view for region in self.regions for view in region.views(slot, group_of(key))]
