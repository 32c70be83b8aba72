"""No KV event brings an erased tenant's tokens back."""

import random

import pytest
import zmq

from rigs.events import Consumer, ids_of
from rigs.servers import free_port
from rigs.simulation.engine import SimulatedEngine
from rigs.simulation.storage import SimulatedStorage
from rigs.waiting import wait_until
from tests.e2e.scheduler.support import prompt
from vllm_ascend_cache.kv_offload.tier_specs import DISK, TierSpec
from vllm_ascend_cache.storage.tags import tenant_of

SALTS = ("erased-salt", "other-salt", None)


@pytest.fixture
def disk(runtime):
    return SimulatedStorage(runtime, random.Random(0))


@pytest.fixture
def replay_endpoint():
    return f"tcp://127.0.0.1:{free_port()}"


@pytest.fixture
def engine(runtime, disk, replay_endpoint, tmp_path):
    events = {"endpoint": f"ipc://{tmp_path}/events", "replay_endpoint": replay_endpoint}
    engine = SimulatedEngine(runtime, 40, 40, [TierSpec(DISK, disk)], events=events, options={"event_format": "vllm"})
    yield engine
    engine.scheduler.shutdown()


@pytest.fixture
def blocks(engine):
    """By salt: the ids of the blocks that it has sent."""
    requests = {salt: engine.add(prompt(3), 1, cache_salt=salt) for salt in SALTS}
    engine.drain()
    engine.runtime.sleep(1)
    return {salt: set(ids_of(request.block_hashes)) for salt, request in requests.items()}


@pytest.fixture
def replayed(engine, blocks, replay_endpoint):
    """The salts whose tokens a consumer gets that asks for every past message."""

    def replay():
        wait_until(lambda: not engine.scheduler.kv_event_publisher._event_queue.unfinished_tasks)
        consumer, numbers = Consumer(), []
        with zmq.Context() as context, context.socket(zmq.DEALER) as socket:
            socket.connect(replay_endpoint)
            socket.send_multipart([b"", bytes(8)])
            while socket.poll(30_000) and (frames := socket.recv_multipart())[-1]:
                numbers.append(int.from_bytes(frames[-2], "big"))
                consumer.receive(frames[-1])
        assert numbers and numbers == list(range(len(numbers)))
        salts = {salt for salt, ids in blocks.items() if ids & consumer.blocks.keys()}
        assert (SALTS[0] in str(consumer.events)) == (SALTS[0] in salts)
        return salts

    return replay


def test_an_idle_engine_does_not_replay_what_was_erased(engine, disk, replayed):
    assert replayed() == set(SALTS)
    disk.announce([tenant_of(SALTS[0])])
    engine.runtime.sleep(1)
    assert replayed() == set(SALTS[1:])
    disk.announce(namespaces=[engine.tiers.scope.namespace])
    engine.runtime.sleep(1)
    assert replayed() == set()


def test_no_salted_block_is_replayed_while_an_erasure_could_go_unseen(engine, disk, replayed):
    disk.fault = "down"
    engine.runtime.sleep(3)
    assert replayed() == {None}
    disk.fault = None
    engine.runtime.sleep(1)
    assert replayed() == set(SALTS)


def test_an_erasure_is_work_that_removes_the_blocks_from_every_medium(engine, disk, blocks):
    consumer, ledger = Consumer().listen_to(engine.scheduler), engine.scheduler.events.ledger
    disk.announce([tenant_of(SALTS[0])])
    engine.runtime.sleep(1)
    engine.drain()
    assert {event["type"] for event in consumer.events} == {"BlockRemoved"}
    removed = {(event["medium"], block) for event in consumer.events for block in event["block_hashes"]}
    assert removed == {(medium, block) for medium in ("GPU", "CPU", "STORAGE") for block in blocks[SALTS[0]]}
    assert [len(medium.labels) for medium in (ledger.device, ledger.host, ledger.storage)] == [6, 6, 6]


def test_what_an_outage_withholds_from_a_new_subscriber_is_announced_after_it(engine, disk, blocks):
    consumer, events = Consumer().listen_to(engine.scheduler), engine.scheduler.events
    disk.fault, events.ledger.must_start_over = "down", True
    engine.runtime.sleep(3)
    events.publish()
    assert consumer.blocks.keys() == blocks[None]
    disk.fault = None
    disk.announce([tenant_of(SALTS[0])])
    engine.runtime.sleep(1)
    events.publish()
    assert consumer.blocks.keys() == blocks[None] | blocks[SALTS[1]]
    assert not consumer.orphans


def test_a_step_that_the_erasure_of_its_model_overtakes_announces_nothing(engine, disk):
    consumer = Consumer().listen_to(engine.scheduler)
    engine.add(prompt(3), 1)
    batch = engine.scheduler.schedule()
    disk.announce(namespaces=[engine.tiers.scope.namespace])
    engine.runtime.sleep(1)
    engine.scheduler.update_from_output(batch, engine.execute(batch))
    engine.drain()
    assert consumer.events == [{"type": "AllBlocksCleared"}]
