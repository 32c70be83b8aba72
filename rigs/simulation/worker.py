"""A made-up worker. A block holds a label that says whose KV it is, and each step checks the blocks that it reads."""

import struct
from collections import defaultdict
from typing import NamedTuple

from rigs.scheduler import SAMPLED_TOKEN
from vllm_ascend_cache.kv_offload.worker.transfers import Finished

LABEL_BYTES = 64
MIXED_WEIGHTS = -1
_FIELDS = struct.Struct("qqqqqq")


class WrongKV(AssertionError):
    pass


class ErasedHit(AssertionError):
    pass


class PrivateKept(AssertionError):
    pass


class Stamp(NamedTuple):
    sent_at: int = 0
    # The request may hit no KV of a request that was sent before this time.
    erased_before: int = 0


class Origin(NamedTuple):
    weights: int
    # The number of external resets before the oldest KV that went into it.
    era: int
    # When the oldest request that went into it was sent.
    sent_at: int


class Label(NamedTuple):
    # A hash of the group, the salt and the tokens up to the block's end.
    contents: int = 0
    weights: int = 0
    era: int = 0
    sent_at: int = 0
    # Whether a request with `cache_store: 0` computed it.
    is_private: int = 0
    # As `contents`, up to the middle of an attention block, where a hit can end with --prefix-match-unit.
    first_half: int = 0

    @classmethod
    def read(cls, payload):
        return cls(*_FIELDS.unpack_from(payload))


def contents_of(request, group, num_tokens):
    prompt = request.prompt_token_ids[:num_tokens]
    salt = (request.cache_salt or "").encode()
    return hash((group, len(salt), *salt, *prompt, *[SAMPLED_TOKEN] * (num_tokens - len(prompt))))


def is_private(request):
    return bool(request.sampling_params) and (request.sampling_params.extra_args or {}).get("cache_store") == 0


class LateTransfers:
    """In place of a worker's `Transfers`. A copy happens at the last moment: when it ends."""

    def __init__(self, device, region, rng, lag):
        """`lag` is the chance that a copy does not end in a given step."""
        self.jobs = {}
        self.lag = lag
        self.num_loaded = 0
        self._device, self._region, self._rng = device, region, rng
        self._finished = []

    def store(self, job, pairs):
        self.jobs[job] = True, pairs

    def load(self, job, pairs):
        self.jobs[job] = False, pairs

    def advance_loads(self):
        self.wait([job for job in self.jobs if self._rng.random() >= self.lag])

    def wait(self, jobs):
        for job in sorted(self.jobs.keys() & set(jobs)):
            is_store, pairs = self.jobs.pop(job)
            for group, block, slot in pairs:
                (view,) = self._region.views(slot, group)
                if is_store:
                    _FIELDS.pack_into(view, 0, *self._device.get(block, Label()))
                else:
                    self._device[block] = Label.read(view)
                    self.num_loaded += 1
            self._finished.append(Finished(job, is_store, LABEL_BYTES * len(pairs), 0.001))

    def take_finished(self):
        finished, self._finished = self._finished, []
        return finished


class Model:
    def __init__(self, block_size, state_groups, num_drafts):
        self.device = {}
        self.weights = 0
        self.stamps = defaultdict(Stamp)
        self._block_size, self._state_groups, self._num_drafts = block_size, state_groups, num_drafts
        self._origins = {}
        # For requests that have not run since they were given blocks: the oldest era that they may hit.
        self._oldest_eras = {}

    def admit(self, request, era, oldest_era):
        self._origins[request] = Origin(self.weights, era, self.stamps[request].sent_at)
        self._oldest_eras[request] = oldest_era

    def compute(self, request, tables, num_tokens):
        end, size = request.num_computed_tokens, self._block_size
        start, oldest_era = end - num_tokens, self._oldest_eras.pop(request, None)
        for group, table in enumerate(tables):
            if group not in self._state_groups:
                reads = [(table[index], (index + 1) * size) for index in range(start // size)]
            elif start and (oldest_era is not None or not self._num_drafts):
                reads = [(table[(start - 1) // size], start)]
            else:
                reads = []
            for block, position in reads:
                self._check(request, self.device.get(block, Label()), group, position, oldest_era)
            if group not in self._state_groups and oldest_era is not None and start % size == size // 2:
                label = self.device.get(table[start // size], Label())
                self._check(request, label._replace(contents=label.first_half), group, start, oldest_era)
        weights, era, sent_at = self._origins[request]
        origin = weights if weights == self.weights else MIXED_WEIGHTS, era, sent_at, is_private(request)
        for group, table in enumerate(tables):
            for position in self._positions_written(request, group, start, end):
                index = (position - 1) // size
                first_half = contents_of(request, group, min(position, index * size + size // 2))
                self.device[table[index]] = Label(contents_of(request, group, position), *origin, first_half)

    def _positions_written(self, request, group, start, end):
        size = self._block_size
        if group not in self._state_groups:
            return [min(end, (index + 1) * size) for index in range(start // size, -(-end // size))]
        if not self._num_drafts or start < max(request.num_prompt_tokens, request.num_tokens - 1):
            return [end]
        # Which drafts are accepted is not known yet. A worker keeps the state at the end of each block that it passes.
        first = max(start - 2 * self._num_drafts, request.num_prompt_tokens) + 1
        return [position for position in range(first, end + 1) if not position % size]

    def _check(self, request, label, group, position, oldest_era):
        where = f"request {request.request_id}, group {group}, token {position}"
        if label.contents != contents_of(request, group, position):
            raise WrongKV(f"{where} reads KV that is not its own")
        if oldest_era is None:
            return
        origin = self._origins[request]
        if label.weights != origin.weights:
            raise WrongKV(f"{where} has hit KV from other weights")
        if label.era < oldest_era:
            raise WrongKV(f"{where} has hit KV from before an external reset")
        if label.sent_at < self.stamps[request].erased_before:
            raise ErasedHit(f"{where} has hit KV from before an erasure")
        if label.is_private:
            raise PrivateKept(f"{where} has hit KV of a private request")
        self._origins[request] = Origin(origin.weights, min(origin.era, label.era), min(origin.sent_at, label.sent_at))
