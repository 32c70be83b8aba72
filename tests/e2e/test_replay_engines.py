"""`replay` against the real scheduler and connector, on the traces that they record."""

import itertools
import json
import os
from unittest import mock

import pytest
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils

from rigs import recording
from rigs.harness import LINE, full_except_on
from rigs.scheduler import NUM_STATE_GROUPS, Rig
from rigs.simulation.engine import BLOCK, SimulatedEngine
from rigs.simulation.runtime import SimulatedRuntime
from vllm_ascend_cache.adapters.keys.hash_seed import share_hash_seed
from vllm_ascend_cache.tools.replay.caches.block_cache import Shape
from vllm_ascend_cache.tools.replay.caches.deployment import Deployment, replay_deployment
from vllm_ascend_cache.tools.replay.inputs import read_inputs


@pytest.fixture(autouse=True)
def no_seed():
    with mock.patch.dict(os.environ), mock.patch.object(kv_cache_utils, "NONE_HASH", None, create=True):
        os.environ.pop("PYTHONHASHSEED", None)
        yield


def test_engines_with_one_secret_record_the_same_ids(tmp_path):
    ids = []
    for index, secret in enumerate(["one", "one", "another"]):
        os.environ.pop("PYTHONHASHSEED", None)
        path = tmp_path / str(index)
        Rig(8, block_size=BLOCK, options=dict(trace_file=path, trace_secret=secret)).serve([1] * 2 * BLOCK)
        ids.append(json.loads(path.read_text())["hash_ids"])
    assert ids[0] == ids[1]
    assert not set(ids[0]) & set(ids[2])


def test_secret_leaves_the_seed_that_stored_blocks_were_keyed_with():
    share_hash_seed("sha256", "one")
    assert os.getenv("PYTHONHASHSEED") == ("0" if LINE == "0.23" else None)
    os.environ["PYTHONHASHSEED"] = "7"
    share_hash_seed("sha256", "one")
    assert os.environ["PYTHONHASHSEED"] == "7"


def test_weak_hash_gets_a_seed_that_only_the_secret_gives():
    starts = []
    for secret in ("one", "one", "another"):
        os.environ.pop("PYTHONHASHSEED", None)
        share_hash_seed("xxhash", secret)
        kv_cache_utils.init_none_hash(get_hash_fn_by_name("xxhash"))
        starts.append(kv_cache_utils.NONE_HASH)
    assert starts[0] == starts[1] != starts[2]


@full_except_on("0.23")
@pytest.mark.parametrize(("layout", "sizes"), [("dense", (40, 90)), ("hybrid", (70, 130))])
def test_replay_agrees_with_the_real_host_tier(layout, sizes, tmp_path):
    runtime, path = SimulatedRuntime(), tmp_path / "trace.jsonl"
    options = dict(layout=layout, checks_kv=False, max_num_batched_tokens=4 * BLOCK, options=dict(trace_file=path))
    try:
        engine = SimulatedEngine(runtime, *sizes, **options)
        num_cached = sum(
            map(engine.serve, itertools.islice(recording.conversations(240, BLOCK, 26 * BLOCK), 0, None, 2))
        )
    finally:
        runtime.stop()
    from_host = engine.tiers.metrics.values["hits"]
    deployment = Deployment(Shape(BLOCK, NUM_STATE_GROUPS * (layout == "hybrid")), *sizes, chunk_size=4 * BLOCK)
    hits = list(replay_deployment(read_inputs([str(path)], None, None).trace, deployment, "default"))
    assert from_host > 0.2 * num_cached
    assert sum(hit.host for hit in hits) == pytest.approx(from_host, rel=recording.MAX_ERROR)
    assert sum(hit.device for hit in hits) == pytest.approx(num_cached - from_host, rel=recording.MAX_ERROR)


@pytest.mark.full
@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_replay_agrees_with_real_engines_that_share_a_disk(kind, request, tmp_path):
    served, replayed = recording.served_and_replayed(request.getfixturevalue(f"{kind}_model"), tmp_path)
    assert recording.disagreements(served, replayed) == {}
