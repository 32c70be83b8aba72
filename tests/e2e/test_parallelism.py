"""Pipeline and data parallelism, on the lines where stock has them."""

import pytest

from rigs import harness
from rigs.tiers import BLOCK, EXACT, disk, prompt
from rigs.waiting import wait_until
from vllm_ascend_cache.settings import SettingError

pytestmark = pytest.mark.line("0.23", "0.30")


@pytest.mark.full
def test_two_stages_give_one_stages_tokens_with_prompts_in_chunks(dense_model, tmp_path):
    prompts, answers = [prompt(length) for length in (150, 20, 97)], []
    # 0.30 switches it off.
    options = dict(skip_tokenizer_init=True, max_num_batched_tokens=64, async_scheduling=harness.LINE == "0.23" or None)
    for stages in (1, 2):
        with harness.engine(dense_model, tmp_path, EXACT, pipeline_parallel_size=stages, **options) as engine:
            answers.append(engine.tokens(prompts, [dict(seed=3, max_tokens=12, ignore_eos=True)] * 3))
    assert answers[0] == answers[1]


@pytest.mark.line("0.30")
def test_async_scheduling_with_stages_is_off_or_refused(configure):
    config, (warning, _) = configure(pipeline_parallel_size=2)
    assert not config.scheduler_config.async_scheduling and "wrong tokens" in warning
    with pytest.raises(SettingError, match="--async-scheduling with pipeline parallelism"):
        configure(pipeline_parallel_size=2, async_scheduling=True)


def test_each_data_parallel_engine_is_given_its_share_of_the_host(configure):
    config, _ = configure(data_parallel_size=4, kv_offloading_size=1)
    assert config.kv_transfer_config.kv_connector_extra_config["host_bytes"] == 2**28


@pytest.mark.full
def test_data_parallel_engines_share_the_disk(dense_model, tmp_path):
    env, tokens = harness.FORK | EXACT | disk(tmp_path / "disk"), prompt(3 * BLOCK + 5)
    options = dict(skip_tokenizer_init=True, data_parallel_size=2, api_server_count=1, kv_offloading_size=0.125)
    with harness.server(dense_model, tmp_path, env, enable_prompt_tokens_details=True, **options) as server:

        def ask(rank):
            body = dict(model=server.model, prompt=tokens, seed=1, max_tokens=6, return_token_ids=True)
            answer = server.client.post(
                "/v1/completions", json=body, headers={"X-data-parallel-rank": str(rank)}
            ).json()
            return answer["choices"][0]["token_ids"], (answer["usage"]["prompt_tokens_details"] or {}).get(
                "cached_tokens", 0
            )

        def series(name, tier):
            lines = (line for line in server.metrics().splitlines() if line.startswith(f"vllm:kv_tier_{name}{{"))
            return [float(line.split()[-1]) for line in sorted(lines) if f'tier="{tier}"' in line]

        computed, num_cached = ask(0)
        wait_until(lambda: series("written_bytes_total", "disk")[0] == 3 * series("capacity_bytes", "host")[0] / 256)
        assert (num_cached, ask(1)) == (0, (computed, 3 * BLOCK))
        assert series("hits_total", "disk") == [0, 3 * BLOCK]
        assert series("capacity_bytes", "host") == [2**26] * 2
