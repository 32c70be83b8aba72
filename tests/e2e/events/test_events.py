"""What a scheduler announces. The simulation rebuilds the contents from the events under random traffic."""

import random

import msgspec
import pytest
import torch
import zmq
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from rigs.events import UNPUBLISHED, Consumer, ids_of
from rigs.scheduler import LINE, Rig
from rigs.servers import free_port
from rigs.simulation.engine import BLOCK, SimulatedEngine
from rigs.simulation.storage import SimulatedStorage
from rigs.waiting import wait_until
from tests.e2e.scheduler.support import prompt
from vllm_ascend_cache.kv_events import ledger
from vllm_ascend_cache.kv_offload.tier_specs import DISK, STORE, TierSpec
from vllm_ascend_cache.settings import SettingError

ROUTER, VLLM = ({"event_format": name} for name in ("router", "vllm"))


def watched(options, num_blocks=40, **more):
    rig = Rig(num_blocks, block_size=BLOCK, events=UNPUBLISHED, options=options, **more)
    return rig, Consumer().listen_to(rig.scheduler)


def tiered(runtime, *storages, num_slots=40):
    specs = [TierSpec(name, storage) for name, storage in zip((DISK, STORE), storages, strict=False)]
    engine = SimulatedEngine(runtime, 8, num_slots, specs, events=UNPUBLISHED, options=ROUTER)
    return engine, Consumer().listen_to(engine.scheduler)


def storage(runtime):
    return SimulatedStorage(runtime, random.Random(0))


def holders(consumer, rig, tokens):
    """The media that are said to hold all the blocks of `tokens`."""
    pairs = {(0, one) for one in ids_of(rig.block_hashes(tokens))}
    return {medium for medium, held in consumer.held.items() if pairs <= held}


@pytest.mark.parametrize(("options", "kind"), [({}, list if LINE == "0.23" else dict), (ROUTER, dict)])
def test_the_encoding_is_the_lines_own_unless_the_router_is_asked_for(options, kind):
    rig, batches = watched(options)[0], []
    rig.scheduler.kv_event_publisher.publish = batches.append
    rig.serve(prompt(2))
    (event,) = msgspec.msgpack.decode(msgspec.msgpack.encode(batches[0]))[1]
    assert type(event) is kind


@pytest.mark.parametrize("model", [{}, dict(num_drafts=2), dict(layout="hybrid", max_num_batched_tokens=BLOCK)])
def test_in_vllms_format_the_devices_events_are_those_of_stock(model, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    tokens, seen = prompt(3), []
    for stock in (True, False):
        rig, consumer = watched(VLLM, stock=stock, retention_interval=BLOCK, **model)
        rig.serve(tokens, cache_salt="tenant")
        rig.serve(tokens, cache_salt="tenant", xargs={"kv_cache_report_mode": "full"})
        assert rig.scheduler.reset_prefix_cache()
        rig.serve([1])
        # Stock repeats states that it no longer has.
        seen.append([one for one in consumer.events if one.get("group_idx", 0) == 0 or not consumer.num_repeats])
    if "num_drafts" in model and LINE != "0.35":
        # MTP computes the last block again, and stock announces that second copy too.
        assert seen[0].pop(-2)["block_hashes"] == seen[0][0]["block_hashes"][-1:]
    assert seen[0] == seen[1] and "tenant" in seen[1][0]["extra_keys"][0]


def test_a_block_is_removed_with_its_last_copy():
    (rig, consumer), tokens = watched(ROUTER, 5), prompt(2, extra=0)
    # The last block is computed again, for its logits.
    assert [rig.serve(tokens) for _ in range(2)] == [0, BLOCK]
    rig.serve(prompt(2, extra=1))
    assert holders(consumer, rig, tokens) == {"GPU"} and rig.serve([*tokens, 1]) == 2 * BLOCK
    rig.pool.get_new_blocks(5)
    rig.scheduler.events.publish()
    assert not consumer.held["GPU"] and not consumer.num_repeats


@pytest.mark.parametrize(
    ("fields", "num_announced"),
    [
        (lambda: {"cache_salt": "tenant"}, 0),
        (lambda: {"xargs": {"kv_transfer_params": {"mrope_position_delta": 3}}}, 0),
        (lambda: {"prompt_embeds": torch.ones(4 * BLOCK + 5, 8, dtype=torch.float16)}, 0),
        (lambda: {"mm_features": [MultiModalFeatureSpec(None, "image", "a", PlaceholderRange(2 * BLOCK + 3, 4))]}, 2),
    ],
    ids=["salt", "positions", "embeddings", "image"],
)
def test_the_router_hears_of_no_block_that_it_would_take_for_plain_text(fields, num_announced):
    (rig, consumer), tokens = watched(ROUTER), prompt(4, extra=5)
    rest = [None] * (2 if LINE == "0.35" else 1)
    rig.scheduler._try_schedule_encoder_inputs = lambda *args, **_: (None, args[2], args[3], *rest)
    assert [rig.serve(tokens, **fields()) for _ in range(2)] == [0, 4 * BLOCK]
    assert consumer.held["GPU"] == {(0, one) for one in ids_of(rig.block_hashes(tokens)[:num_announced])}


def test_an_adapters_blocks_carry_its_name_unless_they_are_salted(tmp_path):
    rig, consumer = watched(ROUTER, lora_config=LoRAConfig(lora_dtype=torch.float16))
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / name).write_text("{}")
    for salt in ("tenant", None):
        rig.serve(prompt(2), lora_request=LoRARequest("legal", 1, str(tmp_path)), cache_salt=salt)
    assert [(one["lora_name"], len(one["block_hashes"])) for one in consumer.events] == [("legal", 2)]


def test_after_a_reset_the_tiers_are_announced_again_and_after_an_external_one_not(runtime):
    (engine, consumer), tokens = tiered(runtime, storage(runtime)), prompt(3)
    engine.serve(tokens)
    assert holders(consumer, engine, tokens) == {"GPU", "CPU", "STORAGE"}
    assert engine.scheduler.reset_prefix_cache()
    assert {"type": "AllBlocksCleared"} in consumer.events
    assert holders(consumer, engine, tokens) == {"CPU", "STORAGE"}
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    assert not any(consumer.held.values())


def test_what_another_engine_wrote_is_announced_when_it_is_restored(runtime):
    disk, tokens = storage(runtime), prompt(5)
    tiered(runtime, disk)[0].serve(tokens)
    runtime.sleep(5)
    engine, consumer = tiered(runtime, disk)
    assert engine.serve(tokens) == 5 * BLOCK
    assert holders(consumer, engine, tokens) == {"GPU", "CPU", "STORAGE"} and not consumer.orphans


@pytest.mark.parametrize("num_emptied", [1, 2])
def test_a_block_leaves_the_storage_when_neither_tier_is_found_to_have_it(runtime, num_emptied):
    storages, tokens = [storage(runtime), storage(runtime)], prompt(3)
    engine, consumer = tiered(runtime, *storages, num_slots=6)
    engine.serve(tokens)
    runtime.sleep(5)
    engine.tiers.host.make_room(6, displace=False)
    assert engine.scheduler.reset_prefix_cache() and holders(consumer, engine, tokens) == {"STORAGE"}
    for emptied in storages[:num_emptied]:
        emptied.entries.clear()
    consumer.events.clear()
    assert engine.serve(tokens) == (0 if num_emptied == 2 else 3 * BLOCK)
    removals = [one["medium"] for one in consumer.events if one["type"] == "BlockRemoved"]
    assert removals == ["STORAGE"] * (num_emptied == 2)


def test_a_write_that_fails_is_taken_back(runtime):
    disk = storage(runtime)
    disk.fault, disk.faulty_calls = "full", {"write"}
    (engine, consumer), tokens = tiered(runtime, disk), prompt(3)
    engine.serve(tokens)
    runtime.sleep(5)
    engine.serve([1])
    assert disk.calls["write"] and not consumer.held["STORAGE"] and "CPU" in holders(consumer, engine, tokens)


def test_only_the_latest_of_a_large_disk_stay_announced(runtime, monkeypatch):
    monkeypatch.setattr(ledger, "_MAX_STORED_TOKENS", 4 * BLOCK)
    engine, consumer = tiered(runtime, storage(runtime))
    for _ in range(3):
        engine.serve(tokens := prompt(3))
    assert len(consumer.held["STORAGE"]) == 4 and "STORAGE" in holders(consumer, engine, tokens)


@pytest.mark.parametrize(("block_size", "num_prompts"), [(16, 60), (8192, 2)])
def test_no_message_is_too_large_for_the_router(block_size, num_prompts):
    rig = Rig(100 * num_prompts, block_size=block_size, events=UNPUBLISHED, options=ROUTER, max_model_len=1 << 20)
    consumer, batches = Consumer().listen_to(rig.scheduler), []
    device, labeller = rig.scheduler.events.ledger.device, rig.scheduler.events._labeller
    for token in range(num_prompts):
        request = rig.add([token] * (100 * block_size))
        for label in labeller.labels(request, 0, 0, 100):
            device.add(request.block_hashes[label.position] + bytes(4), label)
    rig.scheduler.events.ledger.must_start_over = True
    rig.scheduler.kv_event_publisher.publish = lambda batch: batches.append(msgspec.msgpack.encode(batch))
    rig.scheduler.events.publish()
    for batch in batches:
        before = len(consumer.events)
        consumer.receive(batch)
        assert len(consumer.events) - before <= 4096 and len(batch) < 2**24
    assert len(batches) > 1 and len(consumer.held["GPU"]) == 100 * num_prompts and not consumer.orphans


def listening(port):
    events, options = {"endpoint": f"tcp://127.0.0.1:{port}"}, ROUTER | {"event_bind": True}
    return Rig(40, block_size=BLOCK, events=events, options=options)


def test_a_subscriber_that_comes_late_is_told_everything():
    rig, consumer, tokens = listening(port := free_port()), Consumer(), prompt(3)
    rig.serve(tokens)
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.subscribe(b"")
        socket.connect(f"tcp://127.0.0.1:{port}")

        def has_heard():
            rig.serve([1])
            if socket.poll(20):
                consumer.receive(socket.recv_multipart()[2])
            return {"type": "AllBlocksCleared"} in consumer.events

        wait_until(has_heard)
    assert holders(consumer, rig, tokens) == {"GPU"}
    with pytest.raises(SettingError, match=f"EVENT_BIND=1 cannot listen on tcp://127.0.0.1:{port} .*in use"):
        listening(port)
    rig.scheduler.shutdown()


def test_with_events_off_the_pool_and_the_tiers_know_nothing_of_them(runtime):
    engine = SimulatedEngine(runtime, 8, 40)
    engine.serve(prompt(3))
    assert engine.scheduler.events is None and "_maybe_evict_cached_block" not in vars(engine.pool)
    assert [block.label for block in engine.tiers.host._blocks.values()] == [None] * 3
