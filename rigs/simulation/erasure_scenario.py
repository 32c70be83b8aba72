"""Two hosts, each with a disk, and one store, through random erasures, restarts, outages, flushes and full tiers.

The erasures are made by the real `store clear`. The checks: nothing older is hit, stored or announced afterwards, and
the other tenants keep their hits.
"""

import random
from argparse import Namespace
from collections import Counter, defaultdict
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

from rigs.events import UNPUBLISHED, Consumer, ids_of
from rigs.simulation.engine import BLOCK, SimulatedEngine
from rigs.simulation.erasure_truth import EVERYONE, Erasure, ErasureTruth
from rigs.simulation.runtime import SimulatedRuntime
from rigs.simulation.scenario import MissedHit
from rigs.simulation.storage import SimulatedStorage
from rigs.simulation.worker import Label, PrivateKept, Stamp, is_private
from vllm_ascend_cache.adapters.scheduler import eraser
from vllm_ascend_cache.kv_offload.tier_specs import DISK, STORE, TierSpec
from vllm_ascend_cache.storage.erasure_sync import REPEAT_SECONDS
from vllm_ascend_cache.storage.known_erasures import TRUSTED_SECONDS
from vllm_ascend_cache.storage.tags import tenant_of
from vllm_ascend_cache.tools.store import clear, clearing
from vllm_ascend_cache.tools.store.places import Place

NUM_ACTIONS = 30
# Only the first is ever erased by name.
SALTS = ("erased", "other", None)
_SALT_OF = {tenant_of(salt): salt for salt in SALTS}


class ErasedStored(AssertionError):
    pass


class ErasedAnnounced(AssertionError):
    pass


class Host:
    def __init__(self, disk, store):
        # `store` is its own way to the shared one, which can be cut.
        self.disk, self.store = disk, store
        self.engine = self.consumer = None
        # By block id in the events: the salt and the time of the latest request that had the block.
        self.senders = {}
        # Pairs of a salt and a prompt that it must hit.
        self.kept = set()

    @property
    def is_watching(self):
        return self.engine is not None and self.store.fault is None


class ErasureScenario:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.runtime, self.truth, self.counts = SimulatedRuntime(), ErasureTruth(), Counter()
        self.store = SimulatedStorage(self.runtime, rng)
        self.hosts = [Host(SimulatedStorage(self.runtime, rng), self.store.another_client()) for _ in range(2)]
        self._options = dict(layout=rng.choice(["dense", "dense", "hybrid"]), async_scheduling=rng.random() < 0.5)
        self._prompts = [tuple(rng.choices(range(100, 999), k=3 * BLOCK + 2)) for _ in range(2)]
        # The tenants that may yet lose entries, because some host has still to hear of an erasure or a loss.
        self._unsettled = set()
        self._live = defaultdict(list)
        self._hand_offs = []

    def run(self):
        actions = {
            **{self._probe: 8, self._traffic: 3, self._hand_off: 2, self._subscribe: 2, self._erase: 4},
            **{self._stop_or_start: 3, self._cut_or_join: 2, self._flush: 2, self._fill_or_empty: 1, self._settle: 1},
        }
        clock = SimpleNamespace(time=self.runtime.unix_time, monotonic=self.runtime.now, sleep=self.runtime.sleep)
        with ExitStack() as stack:
            stack.callback(self.runtime.stop)
            for module in (clear, clearing):
                stack.enter_context(mock.patch.object(module, "time", clock))
            stack.enter_context(mock.patch.object(eraser, "PIECES_PER_STEP", self.rng.choice([3, 1000])))
            self._settle()
            for action in self.rng.choices(list(actions), list(actions.values()), k=NUM_ACTIONS):
                action()
                self._let_news_spread()
            self._settle()
            for host in self.hosts:
                self._check_bytes(host, self.truth.erased_before)
                assert not host.engine.leaks(), f"an idle engine has {host.engine.leaks()}"
        return self

    # Traffic.

    def _probe(self):
        if not (host := self._running_host()):
            return
        self._drain(host)
        salt, prompt = pair = self.rng.choice(SALTS), self.rng.choice(self._prompts)
        request = self._send(host, prompt, salt)
        self._drain(host)
        hit = host.engine.cached_tokens[request.request_id]
        if pair in host.kept and (host.is_watching or not salt):
            self.counts["hits that had to be kept"] += 1
            if hit < 3 * BLOCK:
                raise MissedHit(f"{salt!r} hit {hit} tokens")
        if not hit and salt not in self._unsettled and host.disk.full_at is None and host.is_watching:
            host.kept.add(pair)

    def _traffic(self):
        """It leaves requests in flight for the next action."""
        if not (host := self._running_host()):
            return
        for _ in range(4):
            prompt = self.rng.choice(self._prompts) + tuple(self.rng.choices(range(100, 999), k=BLOCK))
            xargs = self.rng.choice([None, {"cache_store": 0}])
            self._send(host, prompt, self.rng.choice(SALTS), xargs, max_tokens=2 * BLOCK)
        for _ in range(self.rng.randrange(12)):
            host.engine.step()

    def _hand_off(self):
        """A prefill, or the decode of an earlier one."""
        if not (host := self._running_host()):
            return
        if self._hand_offs:
            prompt, promise, sent_at = self._hand_offs.pop()
            self._send(host, prompt, SALTS[0], {"kv_transfer_params": promise}, sent_at=sent_at)
            self.counts["hand-offs across an erasure"] += sent_at < self.truth.known_before(host, SALTS[0])
        elif host.is_watching:
            prompt, sent_at = tuple(self.rng.choices(range(100, 999), k=2 * BLOCK + 1)), self._now()
            request = self._send(host, prompt, SALTS[0], {"kv_transfer_params": {"do_remote_decode": True}})
            self._drain(host)
            self._hand_offs.append((prompt, host.engine.kv_transfer_params[request.request_id], sent_at))
        self._drain(host)

    def _send(self, host, prompt, salt, xargs=None, max_tokens=1, sent_at=None):
        request = host.engine.add(list(prompt), max_tokens, xargs, cache_salt=salt)
        stamp = Stamp(sent_at or self._now(), self.truth.erased_before(host, salt))
        host.engine.model.stamps[request] = stamp
        self.counts["requests after their erasure"] += stamp.erased_before > 0
        self._live[host].append((request, salt, stamp.sent_at))
        return request

    def _drain(self, host):
        host.engine.drain(2000)
        for request, salt, sent_at in self._live.pop(host, ()):
            self.counts["private requests that were preempted"] += is_private(request) and request.num_preemptions > 0
            for block in ids_of(request.block_hashes):
                host.senders[block] = salt, max(sent_at, host.senders.get(block, (salt, 0))[1])

    def _subscribe(self):
        """A new subscriber is told all that the engine holds."""
        if not (host := self._running_host()):
            return
        self._drain(host)
        host.consumer = Consumer().listen_to(host.engine.scheduler)
        host.engine.scheduler.events.ledger.must_start_over = True
        host.engine.scheduler.events.publish()
        self._check_events(host, self.truth.erased_before)

    # The operator, and faults.

    def _erase(self):
        salt = self.rng.choice([SALTS[0], SALTS[0], EVERYONE])
        tiers = self.rng.choice([[self.store], [self.store], [self.rng.choice(self.hosts).disk]])
        if salt is EVERYONE and tiers == [self.store] and self.rng.random() < 0.3:
            self._flush()
        self._may_lose(SALTS if salt is EVERYONE else [salt])
        self.runtime.sleep(0.01)
        erasure = Erasure(salt, self._now(), self.store in tiers)
        options = dict(salt=None if salt is EVERYONE else [salt], model=None, older_than=None)
        args = Namespace(**options, places=[], stale=False, untagged=False, dry_run=False)
        result, _ = clear.run([Place("", tier, is_store=tier is self.store) for tier in tiers], args)
        if "errors" not in result:
            self.truth.add(erasure, tiers)
            self.counts["erasures"] += 1

    def _stop_or_start(self):
        host = self.rng.choice(self.hosts)
        if host.engine is None:
            self._start(host)
            return
        host.engine.tiers.close()
        host.engine = None
        self._live.pop(host, None)
        self.truth.forget(host)
        self.counts["restarts"] += 1

    def _start(self, host):
        specs = [TierSpec(DISK, host.disk), TierSpec(STORE, host.store)]
        options = {"event_format": "vllm", "decode_reserve": 0}
        num_blocks = 14 if self._options["layout"] == "dense" else 28
        host.engine = SimulatedEngine(
            self.runtime, num_blocks, 60, specs, rng=self.rng, options=options, events=UNPUBLISHED, **self._options
        )
        host.consumer, host.senders = Consumer().listen_to(host.engine.scheduler), {}
        self.truth.learn(host, self._reachable(host))

    def _cut_or_join(self):
        host = self.rng.choice(self.hosts)
        host.store.fault = None if host.store.fault else self.rng.choice(["down", "stuck"])
        self.counts["outages"] += bool(host.store.fault)
        self.runtime.sleep(self.rng.choice([0, TRUSTED_SECONDS + 1]))

    def _flush(self):
        self.store.restart()
        self.truth.forget(self.store)
        is_seen = all(host.is_watching for host in self.hosts) and self.store.full_at is None
        self.counts["flushes that every engine saw" if is_seen else "flushes that an engine missed"] += 1
        if not is_seen:
            self._may_lose(filter(None, SALTS))

    def _fill_or_empty(self):
        tier = self.rng.choice([self.store, self.rng.choice(self.hosts).disk])
        if tier.full_at is None:
            tier.full_at = len(tier.entries)
            self.counts["full tiers"] += 1
        else:
            tier.full_at = None
            self.runtime.sleep(REPEAT_SECONDS + 1)

    def _settle(self):
        """Every fault ends, and every host hears all the news."""
        was_full = any(tier.full_at is not None for tier in self._tiers())
        for tier in self._tiers():
            tier.full_at = None
        for host in self.hosts:
            host.store.fault = None
            if host.engine is None:
                self._start(host)
        self.runtime.sleep(REPEAT_SECONDS + 1 if was_full else 1)
        for _ in self.hosts:
            self._let_news_spread()
        for host in self.hosts:
            self._drain(host)
        self.runtime.sleep(1)
        self._unsettled.clear()

    def _may_lose(self, salts):
        self._unsettled.update(salts)
        for host in self.hosts:
            host.kept = {pair for pair in host.kept if pair[0] not in self._unsettled}

    # Checks.

    def _let_news_spread(self):
        """No engine takes a step meanwhile."""
        self.runtime.sleep(1)
        running = [host for host in self.hosts if host.engine]
        for host in running:
            self.truth.learn(host, self._reachable(host))
        for host in running:
            self.truth.teach(host, [tier for tier in self._reachable(host) if tier.full_at is None])
            self._check_bytes(host, self.truth.known_before)
            if not self._live.get(host):
                self._drain(host)
                self._check_events(host, self.truth.known_before)
                host.engine.check_nothing_private()

    def _check_bytes(self, host, erased_before):
        for tier in self._reachable(host):
            for name, payload in tier.entries.items():
                salt, label = _SALT_OF[tier.tags[name].tenant], Label.read(payload)
                if label.is_private:
                    raise PrivateKept("a private request's block is stored")
                if label.sent_at < erased_before(host, salt):
                    raise ErasedStored(f"the {'store' if tier is self.store else 'disk'} has erased KV of {salt!r}")

    def _check_events(self, host, erased_before):
        for medium, pairs in host.consumer.held.items():
            for salt, sent_at in (host.senders[block] for _, block in pairs):
                self.counts["announced blocks checked"] += 1
                if sent_at < erased_before(host, salt):
                    raise ErasedAnnounced(f"an erased block of {salt!r} is announced for {medium}")

    def _running_host(self):
        return self.rng.choice([host for host in self.hosts if host.engine] or [None])

    def _reachable(self, host):
        return [host.disk] if host.store.fault else [host.disk, self.store]

    def _tiers(self):
        return [self.store, *(host.disk for host in self.hosts)]

    def _now(self):
        return round(1e6 * self.runtime.now()) + 1
