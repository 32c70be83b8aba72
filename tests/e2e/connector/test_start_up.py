"""What the tiers accept and refuse before a model is loaded."""

from unittest import mock

import pytest
from vllm.config import KVTransferConfig

from rigs import tiny_models
from rigs.harness import LINE
from rigs.tiny_models import HYBRID_OPTIONS


@pytest.fixture
def disk(tmp_path):
    return {"DISK_DIR": str(tmp_path / "disk"), "DISK_SIZE": "1 gb"}


def test_the_flag_alone_is_enough_for_a_hybrid_model(configure, hybrid_model):
    config, (line,) = configure(model=hybrid_model, kv_offloading_size=1, **HYBRID_OPTIONS)
    config.__post_init__()  # As the engine does.
    assert config.kv_transfer_config.kv_connector == "AscendCacheConnector" and "KV tiers (host)" in line
    assert config.cache_config.enable_prefix_caching and not config.model_config.multimodal_config.enable_mm_embeds


REFUSALS = {
    "--no-enable-prefix-caching": dict(enable_prefix_caching=False),
    "your own --worker-cls": dict(worker_cls="mine.Worker"),
    "your own --scheduler-cls": dict(scheduler_cls="argparse.Namespace"),
    "--pipeline-parallel-size": dict(pipeline_parallel_size=2),
    "--prefix-caching-hash-algo xxhash": dict(prefix_caching_hash_algo="xxhash"),
    "--load-format dummy": dict(load_format="dummy"),
    "--kv-offloading-size -1": dict(kv_offloading_size=-1),
    r"--kv-offloading-size 1e\+06 needs .* only": dict(kv_offloading_size=1e6),
    "your own KV connector": dict(kv_transfer_config=KVTransferConfig("ExampleConnector", kv_role="kv_both")),
}


@pytest.mark.parametrize("cause", REFUSALS)
def test_what_is_not_proven_is_refused_by_name(configure, disk, cause):
    with pytest.raises(ValueError, match=cause):
        configure(disk, **REFUSALS[cause])


@pytest.mark.parametrize("cause", ["--no-enable-prefix-caching", "your own --worker-cls", "--pipeline-parallel-size"])
def test_the_flag_is_not_advised_where_it_would_be_refused(configure, cause):
    *_, line = configure(**REFUSALS[cause])[1]
    assert f"KV tiers (not with {cause}" in line
    assert "--kv-offloading-size" not in line


def test_the_flag_is_advised_for_a_hybrid_model_and_for_a_sliding_window(configure, hybrid_model, tmp_path):
    assert "KV tiers (need --kv-offloading-size)" in configure(model=hybrid_model, **HYBRID_OPTIONS)[1][-1]
    tiny_models.sliding_window(tmp_path)
    *_, line = configure(model=tmp_path, skip_tokenizer_init=True, max_model_len=None)[1]
    assert "KV tiers (need --kv-offloading-size)" in line


def test_a_pooling_model_runs_without_the_tiers_of_the_environment(configure, disk):
    config, (warning, line) = configure(disk, runner="pooling")
    assert config.kv_transfer_config is None
    assert "runs without them and ignores VLLM_ASCEND_CACHE_DISK_DIR" in warning
    assert "KV tiers (not with a pooling model)" in line
    with pytest.raises(ValueError, match="cannot be used with a pooling model"):
        configure(disk, runner="pooling", kv_offloading_size=1)


def test_a_role_needs_somewhere_to_hand_blocks_over(configure, disk):
    prefill = dict(kv_transfer_config=KVTransferConfig("AscendCacheConnector", kv_role="kv_producer"))
    with pytest.raises(ValueError, match="kv_producer needs VLLM_ASCEND_CACHE_STORE_URL or"):
        configure(kv_offloading_size=1, **prefill)
    config, (line,) = configure(disk, **prefill)
    config.__post_init__()
    assert config.kv_transfer_config.kv_role == "kv_producer" and "reserve (not on a prefill instance)" in line


def test_a_device_that_shares_the_hosts_ram_is_told_what_helps(configure):
    with mock.patch("vllm_ascend.utils.is_rc_device", return_value=True):
        _, (warning, _) = configure(kv_offloading_size=1)
    assert "only a disk or a store adds" in warning


def test_the_guard_stays_for_other_connectors(configure):
    from importlib import import_module

    config, _ = configure(kv_transfer_config=KVTransferConfig("ExampleConnector", kv_role="kv_both"))
    import_module("vllm_ascend.ops")  # As a worker does first. The runners' imports are circular otherwise.
    runner = import_module(
        f"vllm_ascend_cache.adapters.{'v0_35.runner' if LINE == '0.35' else 'worker.runner_v1'}"
    ).ModelRunner
    with pytest.raises(Exception, match="KV cache transfer is not supported"):
        if LINE != "0.35":
            instance = object.__new__(runner)
            instance.vllm_config = config
            instance.initialize_kv_cache_tensors(None)
        else:
            runner._validate_config(config)
