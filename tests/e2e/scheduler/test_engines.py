"""The block manager in real engines: the tokens after a hit, the metrics, the log line and the trace."""

import json
import random
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from rigs import harness, tiny_models

PRIORITY = {"cache_priority": 50, "cache_ttl": 600}


def random_prompt(seed, length):
    return random.Random(seed).choices(range(tiny_models.VOCAB), k=length)


def read_metrics(llm):
    return {
        (metric.name, metric.labels.get("state") or metric.labels.get("reason")): metric.value
        for metric in llm.get_metrics()
        if hasattr(metric, "value")
    }


def scrape(server):
    samples = [sample for family in text_string_to_metric_families(server.metrics()) for sample in family.samples]
    ours = [sample for sample in samples if sample.name.startswith(("vllm:kv_cache_", "vllm:sampler_"))]
    assert all((sample.labels["model_name"], sample.labels["engine"]) == (server.model, "0") for sample in ours)
    values = {(sample.name, sample.labels.get("state")): sample.value for sample in ours}
    assert len(values) == len(ours), "a series appears twice"
    return values


@harness.full_except_on("0.23")
def test_a_hybrid_models_prioritised_prefix_survives_a_flood_and_gives_the_same_tokens(hybrid_model, tmp_path):
    options = tiny_models.HYBRID_OPTIONS | dict(enable_prefix_caching=True, num_gpu_blocks_override=25, max_num_seqs=2)
    options.update(max_model_len=512, max_num_batched_tokens=512)
    kept, lost = random_prompt("kept", 270), random_prompt("lost", 270)
    greedy = dict(temperature=0, max_tokens=6)
    env = {"VLLM_LOG_STATS_INTERVAL": "0.5"}
    with harness.engine(hybrid_model, tmp_path, env, **options) as engine:
        (first,) = engine.generate([kept], [greedy | {"extra_args": PRIORITY}])
        engine.generate([lost], [greedy])
        engine.generate([random_prompt(seed, 270) for seed in range(8)], [greedy | {"max_tokens": 2}] * 8)
        # Alone again, and 256 tokens are one chunk either way, so the arithmetic is the same.
        (again,) = engine.generate([kept], [greedy])
        (recomputed,) = engine.generate([lost], [greedy])
        metrics = engine.run(read_metrics)
        log = engine.log()

    assert (first.num_cached_tokens, again.num_cached_tokens, recomputed.num_cached_tokens) == (0, 256, 0)
    assert again.outputs[0].token_ids == first.outputs[0].token_ids
    assert metrics["vllm:kv_cache_blocks", "free"] + metrics["vllm:kv_cache_blocks", "cached"] == 24
    assert metrics["vllm:kv_cache_priority_blocks", None] == 4
    assert metrics["vllm:num_request_slots", None] == 2
    assert metrics["vllm:admissions_deferred", "slots"] > 0
    assert metrics["vllm:kv_cache_evictions", None] > metrics["vllm:kv_cache_evictions_asked_again", None] == 1
    assert metrics["vllm:sampler_invalid_rows", None] == 0
    assert "4 held by priority" in log


@pytest.mark.parametrize(
    "api_servers", [pytest.param(1, marks=harness.full_except_on("0.35")), pytest.param(2, marks=pytest.mark.full)]
)
def test_a_server_takes_priorities_shows_its_pool_and_records_a_trace(dense_model, tmp_path, api_servers):
    trace = tmp_path / "trace.jsonl"
    options = dict(skip_tokenizer_init=True, num_gpu_blocks_override=13, enable_prompt_tokens_details=True)
    env = {"VLLM_ASCEND_CACHE_TRACE_FILE": str(trace)} | (harness.FORK if api_servers == 1 else {})
    with harness.server(dense_model, tmp_path, env, api_server_count=api_servers, **options) as server:

        def post(seed, **xargs):
            body = dict(prompt=random_prompt(seed, 260), max_tokens=2, vllm_xargs=xargs)
            return server.post("/v1/completions", **body)

        assert scrape(server)["vllm:kv_cache_blocks", "free"] == 12
        for name, value in [("cache_priority", 101), ("cache_priority", "high"), ("cache_ttl", -1)]:
            refusal = post("kept", **{name: value})
            assert refusal.status_code == 400
            assert name in refusal.text
        post("kept", **PRIORITY).raise_for_status()
        for seed in range(8):
            post(seed).raise_for_status()
        assert post("kept").json()["usage"]["prompt_tokens_details"]["cached_tokens"] == 256
        metrics = scrape(server)

    assert [metrics["vllm:kv_cache_blocks", state] for state in ("free", "cached", "running")] == [1, 11, 0]
    assert metrics["vllm:kv_cache_priority_blocks", None] == 2
    assert metrics["vllm:kv_cache_evictions_total", None] == 7
    assert metrics["vllm:sampler_invalid_rows_total", None] == 0
    replay = ["vllm-ascend-cache", "replay", str(trace), "--blocks", "100", "--policy", "lru", "--json"]
    (result,) = json.loads(subprocess.check_output(replay))
    assert result["token_hit_rate"] == pytest.approx(256 / (10 * 260), abs=1e-4)
