import random
import time
from functools import partial

import pytest

from rigs.waiting import wait_until
from tests.ut.kv_offload.support import DENSE, HYBRID, Engine, Gated, chain
from vllm_ascend_cache.eviction import POLICIES
from vllm_ascend_cache.kv_offload.hand_off import HandOff, SeenErasures
from vllm_ascend_cache.kv_offload.io import write_back
from vllm_ascend_cache.storage.disk.store import DiskStore

A, B = chain("a", 6), chain("b", 6)


@pytest.fixture
def disk(tmp_path):
    return DiskStore(tmp_path, 1 << 30)


@pytest.fixture
def filled(disk):
    """It holds A and B. Closing an engine finishes its writes."""
    with Engine(20, disk=disk) as engine:
        engine.serve(A)
        engine.serve(B)
    return disk


@pytest.mark.parametrize("policy", POLICIES)
def test_the_host_gives_up_tails_before_heads(policy):
    with Engine(8, policy=policy) as engine:
        assert [engine.serve(A), engine.serve(B[:4]), engine.serve(A, store=False)] == [0, 0, 4]
        assert (engine.count("host", "queries"), engine.count("host", "hits")) == (16 * 16, 4 * 16)


def test_a_prompt_longer_than_the_host_keeps_its_head():
    with Engine(4) as engine:
        assert [engine.serve(A), engine.count("host", "dropped_blocks"), engine.serve(A)] == [0, 2, 4]


def test_a_priority_survives_a_flood_in_the_host():
    with Engine(12) as engine:
        engine.serve(A, priority=50, ttl=60)
        engine.serve(B)
        for name in range(10):
            engine.serve(chain(name, 3))
        assert (engine.serve(A), engine.serve(B)) == (6, 0)


def test_a_hybrid_prefix_ends_at_its_last_whole_state_and_only_that_is_read(disk):
    with Engine(20, layout=HYBRID, ranks=2, disk=disk) as engine:
        engine.serve(A, states=(1, 3))
    with Engine(20, layout=HYBRID, ranks=2, disk=disk) as engine:
        assert engine.serve(A, store=False) == 4
        assert engine.count("disk", "read_bytes") == 2 * (4 * 4096 + 2 * 3000)
        assert [engine.serve(A[:3], store=False), engine.serve(A[:1], store=False)] == [2, 0]


def test_each_block_is_credited_to_the_tier_that_it_came_from(filled):
    with Engine(20, disk=filled) as engine:
        assert [engine.serve(A[:2]), engine.serve([*A, b"new"])] == [2, 6]
        assert [engine.count(tier, name) // 16 for tier in ("host", "disk") for name in ("queries", "hits")] == [
            9,
            2,
            7,
            6,
        ]


def test_a_restore_waits_for_room_that_another_holds_and_is_no_miss(filled):
    with Engine(8, disk=filled) as engine:
        first, second = engine.begin(A), engine.begin(B)
        engine.step_until(lambda: first.restore(A))
        until = time.monotonic() + 0.7
        while time.monotonic() < until:
            engine.step()
            assert not second.restore(B)
        assert engine.load(first) == 6
        engine.step_until(lambda: second.restore(B))
        assert engine.load(second) == 6


def test_two_requests_for_one_prefix_read_it_once(filled):
    with Engine(8, disk=filled) as engine:
        sessions = [engine.begin(A), engine.begin(A)]
        assert [session.restore(A) for session in sessions] == [False, False]
        for session in sessions:
            engine.step_until(partial(session.restore, A))
            assert engine.load(session) == 6
        assert engine.count("disk", "read_bytes") == 6 * 4096


def test_1000_cancelled_restores_leave_none_outstanding(filled):
    store = Gated(filled, "read_into")
    with Engine(20, disk=store) as engine:
        for index in range(1000):
            session = engine.begin(hashes := (A, B)[index % 2])
            session.restore(hashes)
            if index < 2:
                engine.step_until(lambda session=session, hashes=hashes: session.restore(hashes) or session.held)
                wait_until(lambda: "read_into" in store.calls)
            session.finish()
        store.gate.set()
        engine.settle()
        assert 0 < store.calls.count("read_into") <= 4 and engine.serve(A) == 6


@pytest.mark.parametrize("hanging", ["contains", "read_into"])
def test_a_disk_that_hangs_costs_one_timeout_and_is_used_again_when_it_answers(filled, hanging):
    store = Gated(filled, hanging)
    with Engine(20, timeout=0.1, disk=store) as engine:
        assert engine.serve(A, store=False) == 0 and engine.count("disk", "timeouts") == 1
        engine.step_until(lambda: not engine.tiers.secondary[0].is_usable)
        assert engine.begin(B).restore(B)
        store.gate.set()
        engine.step_until(lambda: engine.tiers.secondary[0].is_usable)
        engine.settle()
        assert engine.serve(B) == 6


def test_a_slow_disk_drops_stores_and_holds_up_nothing(disk):
    store = Gated(disk, "write")
    with Engine(8, disk=store) as engine:
        for name in range(20):
            assert engine.serve(chain(name, 4)) == 0
        assert engine.serve(chain(19, 4)) == 4
        store.gate.set()
        engine.settle()
        assert engine.count("disk", "dropped_blocks") + engine.count("disk", "written_bytes") // 4096 == 80
        assert 0 < engine.count("disk", "written_bytes") <= 9 * 4096


def test_the_write_rate_holds_blocks_back_until_shutdown(disk):
    with Engine(20, disk=(disk, 4096 / write_back.BURST_SECONDS)) as engine:
        engine.serve(A)
        wait_until(lambda: disk.usage().num_entries == 2)
        time.sleep(0.1)
        assert disk.usage().num_entries == 2
    assert disk.usage().num_entries == 6


def test_a_store_in_flight_during_a_reset_comes_to_nothing(disk):
    with Engine(8, disk=disk) as engine:
        session = engine.begin(A)
        keys = engine.start_store(session, A[:3])
        assert engine.tiers.reset()
        # Its slots are still being written, so nobody else gets them.
        other = engine.begin(B)
        others = engine.start_store(other, B)
        assert len(others) == 5
        session.finish_store(keys)
        assert not engine.start_store(session, A)
        other.finish_store(others)
        engine.settle()
        assert engine.serve(A, store=False) == 0
        assert disk.usage().num_entries == len(others)


def test_after_a_weight_change_a_running_request_stores_nothing_and_new_entries_are_private(disk):
    with Engine(8, disk=disk) as engine:
        running = engine.begin(A)
        engine.tiers.weights_changed()
        assert not engine.start_store(running, A)
        assert [engine.serve(A), engine.serve(A)] == [0, 6]
    with Engine(8, disk=disk) as engine:
        assert disk.usage().num_entries == 6 and engine.serve(A) == 0


def test_a_tier_that_cannot_confirm_a_reset_is_not_read(filled):
    store = Gated(filled, "renew_epoch")
    with Engine(8, timeout=0.05, disk=store) as engine:
        assert not engine.tiers.reset()
        assert engine.serve(A, store=False) == 0
        store.gate.set()
        engine.step_until(lambda: engine.tiers.secondary[0].is_usable)
        assert engine.serve(A) == 0


def test_a_decoder_waits_for_what_was_promised_but_not_for_ever(disk):
    store = Gated(disk, "write")
    with Engine(8, disk=store) as prefill, Engine(8, disk=disk) as decode, Engine(8, timeout=0.1, disk=disk) as hasty:
        prefill.serve(A, publishes=True)
        assert hasty.serve(A, store=False, promised=6) == 0 and hasty.count("disk", "timeouts") == 1
        session, until = decode.begin(A), time.monotonic() + 0.1
        while time.monotonic() < until:
            decode.step()
            assert not session.restore(A, 6)
        store.gate.set()
        decode.step_until(lambda: session.restore(A, 6))
        assert decode.load(session) == 6


def test_a_promise_counts_only_between_instances_that_match(caplog):
    parts = {"weights": "1" * 64, "ranks": "2" * 64}
    promise, other = HandOff(parts).promise(5, SeenErasures(0, 0)), HandOff(parts | {"ranks": "3" * 64})
    assert HandOff(parts).num_promised(promise) == 5
    assert other.num_promised(promise) == other.num_promised(promise) == 0
    assert [record.args for record in caplog.records] == [("ranks",)]
    wrong = [None, [], "text", {"do_remote_prefill": True}, promise | {"ascend_cache": {"namespace": 1}}]
    wrong.append(promise | {"ascend_cache": promise["ascend_cache"] | {"num_blocks": "5"}})
    assert {HandOff(parts).num_promised(params) for params in wrong} == {0}


@pytest.mark.parametrize("layout", [DENSE, HYBRID], ids=["dense", "hybrid"])
@pytest.mark.parametrize("seed", range(2))
def test_random_overlapping_requests_never_load_a_wrong_block_and_leak_no_slot(tmp_path, layout, seed):
    rng, live, restored = random.Random(seed), [], 0
    stores = dict(disk=DiskStore(tmp_path, 25 * 8192)) if seed else {}

    def request(engine):
        nonlocal restored
        hashes = chain(rng.randrange(5), rng.randint(1, 8))
        session, keys = engine.begin(hashes, priority=rng.choice([0, 0, 9]), ttl=60), []
        try:
            yield
            while not session.begin([], is_full_hit=False) and not session.restore(hashes):
                yield
            restored += engine.load(session)
            for end in range(1, len(hashes) + 1, 3):
                keys = engine.start_store(session, hashes[:end])
                yield
                session.finish_store(keys)
                keys = []
        finally:
            session.finish()
            session.finish_store(keys)
            assert session.is_over

    with Engine(12, layout=layout, policy="default", **stores) as engine:
        for step in range(1500):
            if len(live) < 4:
                live.append(request(engine))
            one = rng.choice(live)
            if rng.random() < 0.03 or next(one, True):
                one.close()
                live.remove(one)
            if step % 500 == 499:
                assert engine.tiers.reset()
            time.sleep(0)
            engine.tiers.poll()
        for one in live:
            one.close()
        engine.settle()
        assert restored > 20 and not engine.tiers.host._in_use
        assert len(engine.tiers.host._policy) == len(engine.tiers.host)
