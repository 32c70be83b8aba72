"""How the block manager gets into vLLM, and what it relies on there."""

import inspect
import json
import pickle

import pytest
from vllm.config import SchedulerConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import FreeKVCacheBlockQueue
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from rigs.scheduler import LINE, engine_config
from tests.e2e.scheduler.support import BLOCK, CheckedRig, prompt, stats
from vllm_ascend_cache.adapters.scheduler.retention import RetentionQueue
from vllm_ascend_cache.adapters.scheduler.scheduler import AscendCacheScheduler
from vllm_ascend_cache.adapters.scheduler.watched_pool import PoolListeners
from vllm_ascend_cache.settings import SettingError

OPT_IN_SCHEDULERS = {
    "0.23": "vllm_ascend.core.scheduler_dynamic_batch.SchedulerDynamicBatch",
    "0.30": "vllm_ascend.core.batch_job_aware_scheduler.BatchJobAwareScheduler",
    "0.35": "vllm_ascend.core.batch_job_aware_scheduler.BatchJobAwareScheduler",
}


class OwnScheduler(Scheduler):
    pass


def parameters(function):
    return list(inspect.signature(function).parameters)[1:]


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_our_scheduler_goes_over_the_stock_choice_also_in_a_spawned_engine(async_scheduling):
    config = pickle.loads(pickle.dumps(engine_config(async_scheduling=async_scheduling)))
    config.__post_init__()
    stock = SchedulerConfig.get_scheduler_cls(config.scheduler_config)
    ours, *fixes, base = config.scheduler_config.get_scheduler_cls().__bases__
    assert (ours, base) == (AscendCacheScheduler, stock)
    assert {fix.__module__.split(".")[1] for fix in fixes} == {"upstream_fixes"}
    assert issubclass(stock, AsyncScheduler) == async_scheduling


def test_our_scheduler_goes_over_a_scheduler_that_vllm_ascend_names_later():
    config = pickle.loads(pickle.dumps(engine_config())).scheduler_config
    config.scheduler_cls = OPT_IN_SCHEDULERS[LINE]
    ours, *_, base = config.get_scheduler_cls().__bases__
    assert (ours, f"{base.__module__}.{base.__name__}") == (AscendCacheScheduler, OPT_IN_SCHEDULERS[LINE])


@pytest.mark.line("0.30", "0.35")
def test_a_waiting_queue_of_vllm_ascends_own_is_served_and_counted():
    rig = CheckedRig(40, scheduler_cls=OPT_IN_SCHEDULERS[LINE], max_num_seqs=2)
    requests = [rig.add(prompt(2), 4) for _ in range(5)]
    rig.drain()
    assert [request.num_output_tokens for request in requests] == [4] * 5
    assert stats(rig).deferred_for_slots > 0


@pytest.mark.parametrize("own", [OwnScheduler, f"{__name__}.OwnScheduler"])
def test_a_users_own_scheduler_runs_without_the_block_manager(own):
    rig = CheckedRig(8, scheduler_cls=own)
    assert type(rig.scheduler).__bases__[-1] is OwnScheduler
    assert type(rig.pool.free_block_queue) is FreeKVCacheBlockQueue
    assert rig.active == []
    assert "--scheduler-cls" in rig.idle[0]


def test_idle_features_name_their_flag(tmp_path):
    options = {"trace_file": tmp_path / "trace"}
    assert CheckedRig(8, options=options).active == ["decode reserve", "retention (default)", "trace recording"]
    rig = CheckedRig(8, options=options, prefix_caching=False)
    assert rig.active == ["decode reserve"]
    assert rig.idle == [f"{name} (needs --enable-prefix-caching)" for name in ("retention", "trace recording")]


def test_a_trace_has_one_line_for_each_request_that_ran(tmp_path):
    path, shared = tmp_path / "trace.jsonl", prompt(2, extra=0)
    rig = CheckedRig(16, options={"trace_file": path})
    rig.serve(shared + prompt(1), max_tokens=3)
    rig.serve(shared + prompt(1), max_tokens=2)
    rig.serve(shared + prompt(1), cache_salt="another tenant")
    never_ran = rig.add(prompt(1))
    rig.scheduler.finish_requests(never_ran.request_id, type(never_ran.status).FINISHED_ABORTED)

    first, second, salted = map(json.loads, path.read_text().splitlines())
    assert (first["block_size"], first["input_length"], first["output_length"]) == (BLOCK, 3 * BLOCK + 1, 3)
    assert [a == b for a, b in zip(first["hash_ids"], second["hash_ids"], strict=True)] == [True, True, False, False]
    assert not set(first["hash_ids"]) & set(salted["hash_ids"])


@pytest.mark.parametrize("secret", [None, "shared by engines"])
def test_a_trace_links_no_private_request_to_another_and_no_two_salts(tmp_path, secret):
    path, tokens = tmp_path / "trace.jsonl", prompt(3)
    rig = CheckedRig(32, options={"trace_file": path, "trace_secret": secret})
    for salt in None, "a", "b":
        hits = [rig.serve(tokens, xargs={"cache_store": stores}, cache_salt=salt) for stores in (0, 1, 0)]
        assert hits == [0, 0, 3 * BLOCK]
    ids = [one for line in path.read_text().splitlines() for one in json.loads(line)["hash_ids"]]
    assert len(set(ids)) == len(ids) == 9 * 4


@pytest.mark.parametrize("name", ["missing/trace.jsonl", ".", "notes.txt"])
def test_an_unusable_trace_file_stops_start_up(tmp_path, name):
    (tmp_path / "notes.txt").write_text("not a trace")
    with pytest.raises(SettingError, match="VLLM_ASCEND_CACHE_TRACE_FILE"):
        CheckedRig(8, options={"trace_file": tmp_path / name})
    assert (tmp_path / "notes.txt").read_text() == "not a trace"


# Each of these fails when upstream moves something that we wrap.


def test_nothing_is_patched_once_requests_arrive():
    def attributes():
        owners = rig.scheduler, rig.manager, rig.manager.coordinator, rig.pool
        return [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]

    rig = CheckedRig(20)
    before, running = attributes(), rig.add(prompt(2), 2 * BLOCK)
    rig.step()
    rig.scheduler.keys.weight_versions.weights_change()
    rig.serve(prompt(2), xargs={"cache_store": 0, "cache_from": "host"})
    assert running.is_finished()
    assert attributes() == before


def test_the_schedulers_methods_take_a_request_first():
    assert parameters(Scheduler._free_request)[0] == parameters(Scheduler._preempt_request)[0] == "request"


def test_allocate_slots_takes_what_the_gate_passes():
    names = parameters(KVCacheManager.allocate_slots)
    assert names[:4] == ["request", "num_new_tokens", "num_new_computed_tokens", "new_computed_blocks"]
    assert {"num_lookahead_tokens", "num_external_computed_tokens", "delay_cache_blocks", "reserved_blocks"} < {*names}


def test_the_pools_methods_take_what_their_wrappers_pass():
    assert parameters(BlockPool.touch) == parameters(PoolListeners._touch)
    assert parameters(BlockPool.cache_full_blocks)[:6] == parameters(PoolListeners._cache_full_blocks)[:6]
    assert parameters(BlockPool.reset_prefix_cache) == []


def test_no_method_changes_the_free_queue_behind_our_back():
    methods = {name for name, member in vars(FreeKVCacheBlockQueue).items() if inspect.isfunction(member)}
    assert methods - set(vars(RetentionQueue)) <= {"get_all_free_blocks", "iter_blocks_after", "reset_cached_head"}
