"""Random traffic, resets and storage faults, each run decided by one seed. rigs/simulation has the checks."""

import logging
from collections import Counter
from contextlib import ExitStack
from operator import attrgetter
from unittest import mock

import pytest

from rigs.scheduler import LINE
from rigs.simulation.checkpoints import MissedCheckpoint
from rigs.simulation.scenario import Hang, MissedHit, Scenario
from rigs.simulation.worker import WrongKV
from tests.e2e.scheduler.support import without_fix
from vllm_ascend_cache.adapters.connector.jobs import CopyJobs
from vllm_ascend_cache.adapters.scheduler import checkpoints
from vllm_ascend_cache.adapters.scheduler.invalidation import Invalidator
from vllm_ascend_cache.adapters.scheduler.restores import Restores
from vllm_ascend_cache.kv_offload.io.lease import Lease
from vllm_ascend_cache.kv_offload.scheduler.prefix_search import PrefixSearch

SEEDS = [range(first, first + 100) for first in range(0, 2000, 100)]
EVENTS = (
    *("aborts", "preemptions", "hand-offs", "reloads", "external resets", "forced resets during a load"),
    *("errors", "timeouts", "erasures", "blocks loaded", "entries checked", "hits checked"),
    *("stops at a shared prefix", "hits at a shared prefix", "steps with transient states"),
    *(f"Block{change} {medium}" for change in ("Stored", "Removed") for medium in ("GPU", "CPU", "STORAGE")),
    *("AllBlocksCleared", "media beyond the encoder's budget", "pooling inputs of full length"),
    *(["hits inside a block"] if LINE != "0.23" else []),
)


@pytest.fixture(autouse=True)
def quiet():
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize(
    "seeds", [SEEDS[0], *(pytest.param(seeds, marks=pytest.mark.full) for seeds in SEEDS[1:])], ids=str
)
def test_no_wrong_kv_no_hang_no_leak_and_no_missed_hit(seeds):
    counts = Counter()
    for seed in seeds:
        scenario = Scenario(seed)
        try:
            counts += scenario.run().counts
        except Exception as error:
            raise AssertionError(f"Scenario({seed}).run() fails, with {scenario.setup}") from error
    assert [event for event in EVENTS if counts[event] < 5] == []


@pytest.mark.line("0.23")
@pytest.mark.parametrize("seed", [367, 368, 712])
def test_a_request_that_keeps_preempting_itself_lets_the_paused_ones_end(seed):
    assert Scenario(seed).run().counts["preemptions"]


def test_a_seed_repeats_exactly():
    seed = next(seed for seed in range(100) if (setup := Scenario(seed).setup).has_faults and setup.has_two_engines)
    first, second = (Scenario(seed).run() for _ in range(2))
    assert first.history == second.history
    assert first.counts == second.counts
    assert first.counts["blocks loaded"] > 0


def no_stall_breaker():
    return mock.patch.object(Restores, "_end_stall", lambda *_: None)


def no_giving_up():
    return without_fix("oversized_request")


def stock_order_of_loaded_requests():
    return without_fix("loaded_request_waits")


def stock_count_of_states():
    return without_fix("state_overcount")


def no_flush():
    return mock.patch.object(CopyJobs, "finish_before_next_step", lambda _: None)


def stores_never_hold_up_a_step():
    store = CopyJobs.store
    return mock.patch.object(CopyJobs, "store", lambda jobs, blocks, *args: store(jobs, (), *args))


def leases_end_at_once():
    return mock.patch.object(Lease, "revoke", lambda _: True)


def device_outlives_a_reset():
    return mock.patch.object(Invalidator, "invalidate", lambda *_: None)


def no_lookups():
    return mock.patch.object(PrefixSearch, "unasked", lambda *_: [])


def no_stops():
    return mock.patch.object(checkpoints, "end_of_chunk", lambda positions, block_size, start, end: end)


def case(name, error, removals, applies, *lines):
    return pytest.param(error, removals, applies, id=name, marks=[pytest.mark.line(*lines)] if lines else [])


def is_tight(setup):
    return setup.num_blocks < 30 and not setup.aborts and not setup.resets


FAULTS = [
    case(
        "restores deadlock",
        Hang,
        [stock_order_of_loaded_requests, no_stall_breaker],
        lambda setup: is_tight(setup) and setup.layout == "dense",
        "0.23",
        "0.30",
    ),
    case(
        "a hybrid restore hangs",
        Hang,
        [stock_count_of_states, no_stall_breaker, no_giving_up],
        lambda setup: is_tight(setup) and setup.layout == "hybrid",
        "0.23",
        "0.30",
    ),
    case("a block is reused in mid-store", WrongKV, [stores_never_hold_up_a_step], lambda setup: setup.lag),
    case("a load outlives a forced reset", WrongKV, [no_flush], lambda setup: setup.resets > 0.01 and setup.lag),
    case("a slot is reused in mid-write", WrongKV, [leases_end_at_once], lambda setup: setup.num_slots < 20),
    case("the device outlives a reset", WrongKV, [device_outlives_a_reset], lambda setup: setup.resets > 0.01),
    case("a chunk runs past a checkpoint", MissedCheckpoint, [no_stops], lambda setup: setup.layout != "dense", "0.23"),
    case("a hit is missed", MissedHit, [no_lookups], lambda setup: setup.has_two_engines and not setup.has_faults),
]


@pytest.mark.full
@pytest.mark.parametrize(
    ("fix", "applies"),
    [
        pytest.param("chunk_before_media", attrgetter("has_media"), marks=pytest.mark.line("0.23")),
        pytest.param("pooling_at_full_length", attrgetter("is_pooling"), marks=pytest.mark.line("0.23", "0.30")),
    ],
)
def test_the_simulation_finds_a_request_that_never_ends(fix, applies):
    with without_fix(fix), pytest.raises(Hang):
        for scenario in map(Scenario, range(400)):
            if applies(scenario.inputs):
                scenario.run()


@pytest.mark.full
@pytest.mark.parametrize(("error", "removals", "applies"), FAULTS)
def test_the_simulation_finds_a_fault_whose_fix_is_taken_out(error, removals, applies):
    with ExitStack() as stack, pytest.raises(error):
        for removal in removals:
            stack.enter_context(removal())
        for scenario in map(Scenario, range(400)):
            if applies(scenario.setup):
                scenario.run()
