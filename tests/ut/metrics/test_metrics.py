import gc
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from prometheus_client import REGISTRY, CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from vllm_ascend_cache import settings
from vllm_ascend_cache.adapters import metrics as adapter
from vllm_ascend_cache.common.shared_memory import Address
from vllm_ascend_cache.eviction import POLICIES
from vllm_ascend_cache.metrics.publishing import Publisher
from vllm_ascend_cache.metrics.series import BLOCK_SERIES, INVALID_ROWS, SERIES, BlockStats

ROOT = Path(__file__).parents[3]
ROWS = "vllm:sampler_invalid_rows_total"
STATS = BlockStats(*range(len(BlockStats._fields)))


class Observability(SimpleNamespace):
    """Unlike its base, it can be weakly referenced."""


def config(name="model", engine=0, observability=None):
    return SimpleNamespace(
        model_config=SimpleNamespace(served_model_name=name),
        parallel_config=SimpleNamespace(data_parallel_size=2, data_parallel_index=engine),
        observability_config=observability or Observability(),
    )


def value(name, registry=REGISTRY, model_name="model", engine="0", **labels):
    return registry.get_sample_value(name, dict(model_name=model_name, engine=engine, **labels))


@pytest.fixture
def served():
    exported = config()
    adapter.export(exported)
    yield exported
    del exported.observability_config
    gc.collect()


def test_each_number_reaches_its_own_series(served):
    adapter.publisher(served, BLOCK_SERIES).publish(STATS)
    assert value("vllm:num_request_slots") == STATS.slots
    for state in ("free", "cached", "running"):
        assert value("vllm:kv_cache_blocks", state=state) == getattr(STATS, state)
    for reason in ("slots", "blocks", "reserve"):
        assert value("vllm:admissions_deferred_total", reason=reason) == getattr(STATS, f"deferred_for_{reason}")
    assert value("vllm:kv_cache_reserved_blocks") == STATS.reserved
    assert value("vllm:kv_cache_priority_blocks") == STATS.held_by_priority
    assert value("vllm:kv_cache_evictions_total") == STATS.evicted
    assert value("vllm:kv_cache_evictions_asked_again_total") == STATS.asked_again


def test_a_series_appears_once_its_writer_exists_and_engines_stay_apart(served):
    assert value(ROWS) is None
    report = adapter.invalid_rows_reporter(config(engine=1, observability=served.observability_config))
    assert (value(ROWS), value(ROWS, engine="1")) == (None, 0)
    report(2)
    report(3)
    assert value(ROWS, engine="1") == 5


def test_another_process_reports_through_a_pickled_configuration(served):
    worker = f"import pickle, sys, {adapter.__name__} as m; m.invalid_rows_reporter(pickle.load(sys.stdin.buffer))(3)"
    plain = config(observability=SimpleNamespace(**vars(served.observability_config)))
    subprocess.run([sys.executable, "-c", worker], input=pickle.dumps(plain), cwd=ROOT, check=True)
    assert value(ROWS) == 3


def test_several_api_servers_read_the_same_numbers(served, tmp_path, monkeypatch):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    publisher = adapter.publisher(served, BLOCK_SERIES)
    publisher.publish(STATS)
    publisher.publish(STATS._replace(free=0, evicted=50))
    adapter.invalid_rows_reporter(served)(4)
    others = [series for series in SERIES if series not in (*BLOCK_SERIES, INVALID_ROWS)]
    adapter.publisher(served, others).publish(range(len(others)))
    registry = CollectorRegistry()
    MultiProcessCollector(registry)
    for series in SERIES:
        labels = series.labels("model", 0)
        assert value(series.sample_name, registry, **labels) == value(series.sample_name, **labels) is not None
    assert value("vllm:kv_cache_evictions_total", registry) == 50


def test_a_newer_engine_takes_over_its_labels_and_leaves_nothing_open(served):
    adapter.invalid_rows_reporter(served)(1)
    descriptors = len(os.listdir("/proc/self/fd"))
    newer = config()
    adapter.export(newer)
    assert value(ROWS) == 1
    adapter.invalid_rows_reporter(newer)(7)
    assert value(ROWS) == 7
    del newer
    gc.collect()
    assert value(ROWS) == 1
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_a_model_name_stays_text():
    name = '../通义 "x"}\\\n{a'
    exported = config(name)
    adapter.export(exported)
    adapter.invalid_rows_reporter(exported)(1)
    families = text_string_to_metric_families(generate_latest().decode())
    assert [one.labels["model_name"] for family in families for one in family.samples if one.name == ROWS] == [name]


@pytest.mark.parametrize("descriptor_is_reused", [False, True])
def test_a_stale_address_warns_and_writes_nothing(tmp_path, caplog, descriptor_is_reused):
    other = tmp_path / "other"
    other.write_bytes(bytes(4096))
    with other.open("r+b") as file:
        path = f"/proc/{os.getpid()}/fd/{file.fileno()}" if descriptor_is_reused else str(tmp_path / "gone")
        Publisher([INVALID_ROWS], Address(path, "vllm-ascend-cache-0123"), "model", 0).publish([9])
    assert other.read_bytes() == bytes(4096)
    assert "cannot reach the front end" in caplog.text


def test_the_metrics_page_lists_every_series():
    ours = (ROOT / "docs/metrics.md").read_text().partition("## What vLLM already has")[0]
    assert set(re.findall(r"^\| `(vllm:\w+)` \| (\w+)", ours, re.M)) == {(one.name, one.kind) for one in SERIES}


def test_the_settings_page_matches_the_code():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \| (.*?) \|", (ROOT / "docs/settings.md").read_text(), re.M)
    assert [name for name, _, _ in rows] == list(settings.VARIABLES)
    for (name, default, allowed), (field, info) in zip(rows, settings.Settings.model_fields.items(), strict=True):
        assert allowed == info.description
        assert getattr(settings.parse({name: default.strip("`") if "`" in default else ""}), field) == info.default
        assert ("`" in default) == (info.default is not None)


def test_every_retention_policy_is_a_setting():
    name = settings.variable("retention_policy")
    assert tuple(settings.parse({name: policy}).retention_policy for policy in POLICIES) == POLICIES
