"""Random traffic and faults against one or two engines, with the checks that must always hold."""

import itertools
import random
from collections import Counter, defaultdict
from functools import partial

from vllm.v1.request import RequestStatus

from rigs.events import UNPUBLISHED
from rigs.simulation.checkpoints import CheckpointWatch
from rigs.simulation.deadlines import DeadlineWatch
from rigs.simulation.engine import BLOCK, TIMEOUT, SimulatedEngine
from rigs.simulation.events import EventWatch
from rigs.simulation.inputs import ENCODER_TOKENS, Inputs
from rigs.simulation.runtime import SimulatedRuntime
from rigs.simulation.setup import MAX_BLOCKS, ROOMY, Setup
from rigs.simulation.storage import FAULTS, SimulatedStorage
from rigs.simulation.worker import Label, PrivateKept, WrongKV, contents_of
from vllm_ascend_cache.kv_offload.layout import group_of, hash_of
from vllm_ascend_cache.kv_offload.tier_specs import TierSpec
from vllm_ascend_cache.request_options import CACHES
from vllm_ascend_cache.storage.epochs import reset_time_of
from vllm_ascend_cache.storage.format import StorageKey
from vllm_ascend_cache.storage.tags import tenant_of

NUM_REQUESTS = 50
SALT = "salt"
MAX_STEPS_PER_REQUEST = 5000
# A request may meet a timeout in each tier and one for a hand-off, and wait behind others that do.
MAX_SECONDS_WITHOUT_PROGRESS = 20 * TIMEOUT
STEPS_PER_CHECK_OF_EVENTS = 8


class Hang(AssertionError):
    pass


class MissedHit(AssertionError):
    pass


class Scenario:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.setup = Setup.of(rng)
        self.inputs = Inputs(seed, self.setup)
        self.event_format = ("router", "vllm", None)[seed % 3]
        self.runtime = SimulatedRuntime()
        self.counts = Counter()
        # What each step scheduled, and when.
        self.history = []
        self._roots = [rng.choices(range(100, 999), k=MAX_BLOCKS * BLOCK) for _ in range(4)]
        self._sent = []
        self._live = {}
        self._available = {}
        self._owners = {}
        self._checkpoints = CheckpointWatch(self.counts)
        self._deadlines = defaultdict(DeadlineWatch)
        self._max_step_seconds = (0, 0.02)[seed // 3 % 2]
        self._event_watches = {}
        self._weights_of = {}
        self._weight_numbers = itertools.count(1)
        self._storages = []
        self._wrong_entry = None

    def run(self):
        try:
            self._start_engines()
            self._serve()
            self._check_idle()
        finally:
            self.runtime.stop()
            if self._wrong_entry:
                raise self._wrong_entry
        self.counts["blocks loaded"] = sum(engine.copies.num_loaded for engine in self.engines)
        self.counts["preemptions"] = sum(request.num_preemptions for request in self._sent)
        for tier in (tier for engine in self.engines for tier in engine.tiers.secondary):
            self.counts.update({name: tier.metrics.values[name] for name in ("hits", "timeouts", "errors")})
        return self

    def _start_engines(self):
        setup = self.setup
        shared = self._new_storage() if setup.tiers else None
        roles = ["kv_producer", "kv_consumer"] if setup.has_two_engines else ["kv_both"]
        names = ("layout", "num_drafts", "async_scheduling", "policy", "max_num_seqs", "max_num_batched_tokens", "lag")
        self.engines = []
        for role in roles:
            # The last tier is shared, and a disk before it is the engine's own.
            stores = [*(self._new_storage() for _ in setup.tiers[1:]), shared]
            rate = self.rng.choice([None, 1000]) if setup.has_faults else None
            specs = [TierSpec(name, store, None, rate) for name, store in zip(setup.tiers, stores, strict=False)]
            engine = SimulatedEngine(
                self.runtime,
                setup.num_blocks,
                setup.num_slots,
                specs,
                rng=self.rng,
                role=role,
                max_model_len=MAX_BLOCKS * BLOCK,
                options={"decode_reserve": setup.decode_reserve, "event_format": self.event_format}
                | {"max_step_seconds": self._max_step_seconds},
                clock=partial(next, itertools.count(0, 0.01)),
                events=self.event_format and UNPUBLISHED,
                **{name: getattr(setup, name) for name in names},
                **self.inputs.engine_options,
            )
            self.engines.append(engine)
            if self.event_format:
                self._event_watches[engine] = EventWatch(engine, self.event_format == "router", self._sent)

    def _new_storage(self):
        capacity = self.rng.choice([None, 30]) if self.setup.has_faults else None
        storage = SimulatedStorage(self.runtime, self.rng, self.rng.choice([0.0005, 0.004]), capacity)
        storage.on_write = self._watch_write
        self._storages.append(storage)
        return storage

    def _serve(self):
        rng, moved_at = self.rng, 0.0
        while len(self._sent) < NUM_REQUESTS or any(engine.is_busy for engine in self.engines):
            while len(self._sent) < NUM_REQUESTS and len(self._live) < 10 and rng.random() < 0.3:
                self._send_random(rng.choice(self.engines))
            self._disturb(rng.choice(self.engines))
            for engine in self.engines:
                num_delivered = engine.num_delivered
                self._deadlines[engine].before_step(engine.scheduler)
                batch = engine.step(rng.uniform(0.001, 0.03))
                self._deadlines[engine].after_step(engine.scheduler, batch)
                self.history.append((self.runtime.now(), batch and list(batch.num_scheduled_tokens.items())))
                if not self._live or (batch and batch.total_num_scheduled_tokens):
                    moved_at = self.runtime.now()
                self._checkpoints.after_step(engine.scheduler, batch, self._hashes)
                self._follow_requests(engine)
                is_due = engine.num_delivered > num_delivered and not engine.num_delivered % STEPS_PER_CHECK_OF_EVENTS
                if is_due and self.event_format:
                    self._event_watches[engine].check_contents()
            if self.runtime.now() - moved_at > MAX_SECONDS_WITHOUT_PROGRESS:
                raise Hang(f"nothing runs: {[(one.request_id, one.status.name) for one in self._live]}")
        self.counts["steps"] = len(self.history)

    # Traffic.

    def _send_random(self, engine):
        rng = self.rng
        length = max(1, rng.randint(0, MAX_BLOCKS - 2) * BLOCK + rng.choice(self.inputs.offsets()))
        shared = rng.choice([length, length, rng.randint(0, length)])
        prompt = rng.choice(self._roots)[:shared] + rng.choices(range(100, 999), k=length - shared)
        if self._sent and rng.random() < 0.3:
            prompt = [*rng.choice(self._sent).all_token_ids, *[5] * rng.randrange(3)][: (MAX_BLOCKS - 1) * BLOCK]
        limits = {"max_offload_tokens": rng.randrange(99), "max_load_tokens": rng.randrange(99)}
        hand_off = {"kv_transfer_params": {"do_remote_decode": True}}
        cache_use = rng.choice([{"cache_store": 0}, {"cache_from": rng.choice(CACHES[1:])}])
        xargs = rng.choice(
            [None] * 5 + [{"cache_priority": rng.randrange(101)}, {"kv_transfer_params": limits}, hand_off, cache_use]
        )
        prompt = self.inputs.lengthened(prompt, MAX_BLOCKS * BLOCK)
        self._send(engine, prompt, xargs, rng.choice([None] * 6 + [SALT]))

    def _send(self, engine, prompt, xargs, salt):
        max_tokens = min(MAX_BLOCKS * BLOCK - len(prompt) or 1, self.rng.choice([1, 2, 5, BLOCK, 2 * BLOCK + 1]))
        priority = self.rng.randrange(3) if self.setup.policy == "priority" else 0
        fields = dict(priority=priority, cache_salt=salt, mm_features=self.inputs.media_of(prompt))
        request = engine.add(prompt, max_tokens, xargs, arrival_time=len(self._sent) + 1, **fields)
        num_media_tokens = sum(item.mm_position.length for item in request.mm_features)
        self.counts["media beyond the encoder's budget"] += num_media_tokens > ENCODER_TOKENS
        self.counts["pooling inputs of full length"] += len(prompt) == MAX_BLOCKS * BLOCK
        self._sent.append(request)
        self._live[request] = engine, len(self.history)
        if "max_load_tokens" not in (request.kv_transfer_params or {}) and "cache_from" not in (xargs or {}):
            self._available[request] = self._num_available(engine, request)

    def _follow_requests(self, stepped):
        self._weights_of.setdefault(stepped.tiers.scope.namespace, stepped.model.weights)
        for request, (engine, first_step) in list(self._live.items()):
            if engine is not stepped:
                continue
            self._check_hit(engine, request)
            if request.is_finished():
                # Each one fits the pool, so none may be ended for want of room.
                is_whole = request.num_output_tokens == request.max_tokens
                if request.pooling_params:
                    is_whole = request.status is RequestStatus.FINISHED_STOPPED
                assert is_whole or request.status is RequestStatus.FINISHED_ABORTED
                del self._live[request]
                self._index(request)
                if "do_remote_prefill" in (promise := engine.kv_transfer_params.pop(request.request_id, {})):
                    self.counts["hand-offs"] += 1
                    xargs = {"kv_transfer_params": promise}
                    self._send(self.engines[-1], request.prompt_token_ids, xargs, request.cache_salt and SALT)
            elif len(self.history) - first_step > MAX_STEPS_PER_REQUEST:
                raise Hang(f"request {request.request_id} has not ended")

    # Faults.

    def _disturb(self, engine):
        rng, setup = self.rng, self.setup
        if engine.scheduler.requests and rng.random() < setup.aborts:
            engine.scheduler.finish_requests(
                rng.choice(list(engine.scheduler.requests)), RequestStatus.FINISHED_ABORTED
            )
            self.counts["aborts"] += 1
        # Most resets should meet a copy.
        if len(self._sent) < NUM_REQUESTS and rng.random() < setup.resets * (4 if engine.is_loading else 1):
            self._reset(engine)
        if self._storages and len(self._sent) < NUM_REQUESTS and rng.random() < setup.resets:
            self._erase_the_salt()
        if setup.has_faults and rng.random() < 0.02:
            storage = rng.choice(self._storages)
            storage.fault = rng.choice([None, None, None, *FAULTS])
            storage.faulty_calls = rng.choice([None, None, {"read_into"}, {"write"}, {"contains"}, {"update epoch"}])
            if rng.random() < 0.05:
                storage.restart()

    def _erase_the_salt(self):
        self.counts["erasures"] += 1
        self.rng.choice(self._storages).announce([tenant_of(SALT)])

    def _reset(self, engine):
        self._available.clear()
        if self.rng.random() < 0.15:
            engine.reload_weights(next(self._weight_numbers))
            self.counts["reloads"] += 1
            return
        is_forced, is_external = self.rng.random() < 0.6, self.rng.random() < 0.3
        self.counts["forced resets"] += is_forced
        self.counts["forced resets during a load"] += is_forced and engine.is_loading
        self.counts["external resets"] += is_external
        is_done = engine.scheduler.reset_prefix_cache(is_forced, is_external)
        assert is_done or not is_forced or (is_external and self.setup.has_faults), "a forced reset has failed"
        self._weights_of.setdefault(engine.tiers.scope.namespace, engine.model.weights)
        for other in self.engines if is_external else ():
            if other.model.weights == engine.model.weights:
                other.era += 1
                if other is engine or not self.setup.has_faults:
                    other.oldest_era = other.era

    # Checks.

    def _hashes(self, request):
        return self.engines[0].side.whole_blocks.hashes(request)

    def _index(self, request):
        for index, block_hash in enumerate(self._hashes(request)):
            self._owners[block_hash] = request, (index + 1) * BLOCK

    def _watch_write(self, name, payload):
        """A writer would take an exception for a fault of its storage, and go on."""
        try:
            self._check_entry(name, payload)
        except Exception as error:
            self._wrong_entry = self._wrong_entry or error

    def _check_entry(self, name, payload):
        if hash_of(name.key) not in self._owners:
            for request in self._live:
                self._index(request)
        request, num_tokens = self._owners[hash_of(name.key)]
        label = Label.read(payload)
        if label.contents != contents_of(request, group_of(name.key), num_tokens):
            raise WrongKV(f"an entry for token {num_tokens} of request {request.request_id} holds other KV")
        if label.weights != self._weights_of[name.namespace]:
            raise WrongKV("an entry holds KV from other weights than its namespace's")
        if label.is_private:
            raise PrivateKept("an entry holds KV of a private request")
        self.counts["entries checked"] += 1

    def _num_available(self, engine, request):
        """The tokens that it must hit, because they are in a tier that cannot lose them."""
        setup, tiers = self.setup, engine.tiers
        is_current = self._weights_of.get(tiers.scope.namespace) == engine.model.weights
        if request.cache_salt and setup.resets:
            return 0
        # A decode whose prefill came before a reset is erased with it.
        promise = (request.kv_transfer_params or {}).get("ascend_cache")
        if promise and promise["reset_time"] < tiers.scope.reset_time:
            return 0
        if setup.has_faults or not is_current or any(one.era != engine.era for one in self.engines):
            return 0

        def is_kept(key):
            if setup.num_slots == ROOMY and (block := tiers.host.get(key)) and block.is_ready:
                return not tiers.has_missed_a_reset
            names = ((one.storage, one.storage.epochs.get(tiers.scope.namespace)) for one in tiers.secondary)
            # An engine's own disk shows a reset by another engine a little late. What it held must not be hit.
            current = ((store, epoch) for store, epoch in names if reset_time_of(epoch) >= tiers.scope.reset_time)
            return any(StorageKey(tiers.scope.namespace, epoch, key) in store.entries for store, epoch in current)

        hashes = self._hashes(request)[: (request.num_tokens - 1) // BLOCK]
        keys = tiers.layout.longest_prefix(hashes, is_kept, ROOMY)
        has_room = 2 * len(keys) <= setup.num_slots and setup.num_blocks >= MAX_BLOCKS + 1 + 18
        return BLOCK * tiers.layout.num_blocks_in(len(keys)) if has_room else 0

    def _check_hit(self, engine, request):
        if request.request_id not in engine.cached_tokens or request not in self._available:
            return
        available, hit = self._available.pop(request), engine.cached_tokens[request.request_id]
        if hit < available and not request.num_preemptions:
            raise MissedHit(f"request {request.request_id} hit {hit} tokens of {available}")
        self.counts["hits checked"] += available > 0
        self.counts["hits inside a block"] += hit % BLOCK == self.inputs.unit
        self._checkpoints.after_hit(self._hashes(request), hit)

    def _check_idle(self):
        """No engine takes a step any more, so the I/O threads must finish by themselves."""
        for storage in self._storages:
            storage.fault = None
        self.runtime.sleep(2 * TIMEOUT)
        for _ in range(200):
            if any(engine.tiers.is_writing for engine in self.engines):
                self.runtime.sleep(TIMEOUT)
        # A real engine is woken for the erasures that its tiers have passed on meanwhile.
        for engine in self.engines:
            engine.drain(MAX_STEPS_PER_REQUEST)
        for watch in self._event_watches.values():
            watch.check_contents()
            watch.check_history()
            self.counts.update(f"{one['type']} {one.get('medium', '')}".strip() for one in watch.consumer.events)
        for engine in self.engines:
            assert not engine.leaks(), f"an idle engine has {engine.leaks()}"
            engine.check_nothing_private()
            assert sum(engine.scheduler.misses.tokens) == engine.num_missed_tokens, "hits and misses do not add up"
            engine.tiers.poll()
            assert engine.tiers.host.num_unpinned_slots == engine.tiers.host.num_slots, "a lease has not ended"
