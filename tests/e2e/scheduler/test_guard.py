"""A user's own scheduler decides what runs, and still gives no wrong hit and keeps nothing private."""

import pytest
import torch
from vllm.config import LoRAConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from rigs import harness, tiny_models
from rigs.scheduler import Rig
from rigs.tiers import EXACT, ask
from tests.e2e.scheduler.support import BLOCK, CheckedRig, prompt
from tests.e2e.upstream_fixes.test_lora_loads import OPTIONS, assert_failed, delete
from vllm_ascend_cache.upstream_fixes.lora_loads.reports import FORMS

PRIVATE = {"cache_store": 0}


class NewestFirst(Scheduler):
    def add_request(self, request):
        super().add_request(request)
        self.waiting.remove_request(request)
        self.waiting.prepend_request(request)


class Overlapping(AsyncScheduler):
    pass


@pytest.fixture(params=[NewestFirst, Overlapping])
def own(request):
    return dict(scheduler_cls=request.param, async_scheduling=request.param is Overlapping)


def test_its_order_holds():
    rig = CheckedRig(20, scheduler_cls=NewestFirst, max_num_seqs=1)
    ids = [rig.add(prompt(1)).request_id for _ in range(3)]
    rig.drain()
    assert list(rig.finish_reasons) == ids[::-1]


def test_a_private_request_hits_and_leaves_nothing_also_after_a_preemption(own):
    rig, public = CheckedRig(9, **own), prompt(1, extra=0)
    rig.serve([*public, 1])
    assert rig.serve(public + prompt(2), xargs=PRIVATE) == BLOCK
    assert sum(block.block_hash is not None for block in rig.pool.blocks) == 1
    requests = [rig.add(prompt(2), 3 * BLOCK, PRIVATE) for _ in range(2)]
    rig.drain()
    assert any(request.num_preemptions for request in requests)
    assert not any(block.block_hash for block in rig.pool.blocks)


def test_cache_from_skips_the_device_and_reports(own):
    rig, tokens = CheckedRig(20, **own), prompt(2)
    assert [rig.serve(tokens, xargs={"cache_from": cache}) for cache in ("device", "host", "device")] == [
        0,
        0,
        2 * BLOCK,
    ]
    assert rig.kv_transfer_params["2"] == {"ascend_cache_hits": {"device": 2 * BLOCK}}


def test_new_weights_empty_the_cache(own):
    rig, tokens = CheckedRig(20, **own), prompt(2)
    assert [rig.serve(tokens) for _ in range(2)] == [0, 2 * BLOCK]
    rig.scheduler.keys.weight_versions.weights_change()
    assert [rig.serve(tokens) for _ in range(2)] == [0, 2 * BLOCK]


def test_a_request_that_fits_no_pool_ends(own):
    rig = CheckedRig(2, **own)
    request = rig.add(prompt(3))
    rig.drain()
    assert rig.finish_reasons[request.request_id] == "error"


@pytest.fixture
def tuned(own):
    return Rig(40, block_size=BLOCK, lora_config=LoRAConfig(lora_dtype=torch.float16), **own)


def test_an_adapter_with_new_files_misses_the_old_ones_blocks(tuned, tmp_path):
    tokens, adapter = prompt(2), LoRARequest("tuned", 1, str(tmp_path), load_inplace=True)
    for seed in range(2):
        tiny_models.adapter(tmp_path, seed)
        assert [tuned.serve(tokens, lora_request=adapter) for _ in range(2)] == [0, 2 * BLOCK]


def test_an_adapter_that_a_worker_cannot_read_fails_only_its_request(tuned, tmp_path):
    tiny_models.adapter(tmp_path, seed=1)
    tuned.add(prompt(2), 4, lora_request=LoRARequest("tuned", 1, str(tmp_path)))
    while FORMS not in vars(step := tuned.scheduler.schedule()):
        tuned.scheduler.update_from_output(step, tuned.execute(step))
    vars(step)[FORMS][1].report_failure("gone", is_missing=True)
    (output,) = tuned.scheduler.update_from_output(step, tuned.execute(step))[0].outputs
    assert str(output.finish_reason) == "error"
    assert not any(block.block_hash for block in tuned.pool.blocks)
    assert tuned.serve(prompt(1)) == 0


@pytest.mark.full
def test_in_a_real_engine(dense_model, tmp_path):
    def adapter(number, seed, **fields):
        (path := tmp_path / str(number)).mkdir(exist_ok=True)
        tiny_models.adapter(path, seed)
        return dict(lora_name=str(number), lora_int_id=number, lora_path=str(path), **fields)

    tokens = list(range(20, 220))
    with harness.engine(dense_model, tmp_path, EXACT, **OPTIONS, scheduler_cls=f"{__name__}.Overlapping") as engine:
        assert [ask(engine, tokens, extra_args=xargs)[1] for xargs in (PRIVATE, None, None)] == [0, 0, 128]
        cold, _ = ask(engine, tokens, gone := adapter(1, seed=1))
        old, _ = ask(engine, tokens, adapter(2, seed=2))
        reloaded, _ = ask(engine, tokens, adapter(2, seed=1, load_inplace=True))
        assert reloaded == cold != old
        delete(gone)
        assert_failed(*engine.generate([tokens], [{}], gone))
        assert ask(engine, tokens)[1] == 128
