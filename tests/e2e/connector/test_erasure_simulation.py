"""Random erasures, restarts, outages, flushes and full tiers. rigs/simulation/erasure_scenario.py has the checks."""

import logging
from collections import Counter
from unittest import mock

import pytest

from rigs.simulation.erasure_scenario import ErasedAnnounced, ErasedStored, ErasureScenario
from rigs.simulation.scenario import MissedHit
from rigs.simulation.worker import ErasedHit, PrivateKept
from vllm_ascend_cache.adapters.scheduler.eraser import Eraser
from vllm_ascend_cache.adapters.scheduler.invalidation import Invalidator
from vllm_ascend_cache.kv_events.ledger import Ledger
from vllm_ascend_cache.kv_offload.hand_off import HandOff
from vllm_ascend_cache.kv_offload.io.monitor import Monitor
from vllm_ascend_cache.storage import erasure_sync
from vllm_ascend_cache.storage.erasure_sync import ErasureSync
from vllm_ascend_cache.storage.known_erasures import KnownErasures
from vllm_ascend_cache.tools.store import clearing

SEEDS = [range(20), *(range(first, first + 70) for first in range(20, 300, 70))]
EVENTS = (
    *("erasures", "restarts", "outages", "full tiers", "flushes that every engine saw"),
    *("flushes that an engine missed", "requests after their erasure", "hand-offs across an erasure"),
    *("hits that had to be kept", "announced blocks checked", "private requests that were preempted"),
)


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize(
    "seeds", [SEEDS[0], *(pytest.param(seeds, marks=pytest.mark.full) for seeds in SEEDS[1:])], ids=str
)
def test_nothing_erased_or_private_is_hit_stored_or_announced_and_others_keep_their_hits(seeds):
    counts = Counter()
    for seed in seeds:
        try:
            counts += ErasureScenario(seed).run().counts
        except Exception as error:
            raise AssertionError(f"ErasureScenario({seed}).run() fails") from error
    assert [event for event in EVENTS if not counts[event]] == []


def sweeping_only_what_is_recorded():
    record = ErasureSync._record

    def record_first(sync, known):
        sync._storage.add_erasures(known.beyond(sync._stored))
        record(sync, known)

    return mock.patch.object(ErasureSync, "_record", record_first)


def nothing_passed_on_while_idle():
    return mock.patch.object(Monitor, "_renew_epoch", lambda *_: None), mock.patch.object(ErasureSync, "pass_on")


def announcing_what_may_be_erased():
    take = Ledger.take
    return mock.patch.object(Ledger, "take", lambda ledger, erasures, is_current: take(ledger, erasures))


ERASED = (ErasedHit, ErasedStored, ErasedAnnounced)
FAULTS = {
    "the other tier is full": (ErasedStored, lambda: [sweeping_only_what_is_recorded()]),
    "the engine stops while idle": (ErasedStored, nothing_passed_on_while_idle),
    "the store was just flushed": (ERASED, lambda: [mock.patch.object(clearing, "EVERY_MODEL", b"\xff" * 16)]),
    "the store is down": (ERASED, lambda: [mock.patch.object(KnownErasures, "is_current", True)]),
    "the store has lost its record": (ERASED, lambda: [mock.patch.object(ErasureSync, "_doubt_every_salt")]),
    "every flush costs the salted entries": (
        MissedHit,
        lambda: [mock.patch.object(erasure_sync, "TRUSTED_SECONDS", 0)],
    ),
    "no removal events": (ErasedAnnounced, lambda: [mock.patch.object(Eraser, "start")]),
    "announced again in an outage": (ErasedAnnounced, lambda: [announcing_what_may_be_erased()]),
    "a decode instance stores": (ERASED, lambda: [mock.patch.object(HandOff, "was_erased_since", return_value=False)]),
    "a private request is cached": (PrivateKept, lambda: [mock.patch.object(Invalidator, "never_cache")]),
}


@pytest.mark.full
@pytest.mark.parametrize("fault", FAULTS)
def test_the_simulation_finds_a_fault_whose_fix_is_taken_out(fault, request):
    error, removals = FAULTS[fault]
    for removal in removals():
        removal.start()
        request.addfinalizer(removal.stop)
    with pytest.raises(error):
        for seed in range(300):
            ErasureScenario(seed).run()
