"""Bugs of the stock workers. When a test fails, upstream has fixed its bug, and our fix can go."""

import gc
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from unittest import mock

import pytest
import torch

from rigs import harness, tiny_models
from rigs.lookup import HIDDEN
from rigs.tiers import BLOCK, EXACT, prompt
from tests.e2e.upstream_fixes.support import IN_PROCESS, STOCK, assert_ends_the_engine, on_lines_of, without


@on_lines_of("worker.lora_base_tokens")
def test_a_token_with_no_adapter_gets_the_last_one():
    from vllm.lora.ops.torch_ops import bgmv_shrink

    adapters, output = torch.tensor([[[2.0]], [[3.0]]]), torch.zeros(2, 1)
    bgmv_shrink(torch.ones(2, 1), adapters, output, torch.tensor([0, -1]))
    assert output.flatten().tolist() == [2, 3]


@on_lines_of("worker.stale_generator")
def test_more_input_with_another_seed_keeps_the_first_generator():
    from vllm import SamplingParams

    import_module("vllm_ascend.ops")  # As a worker does first. The runner's imports are circular otherwise.
    stock = import_module("vllm_ascend._310p.model_runner_310p").NPUModelRunner310
    request = mock.Mock(generator=torch.Generator().manual_seed(1))
    runner = mock.Mock(requests={"a": request}, device="cpu")
    more = mock.Mock(prompt_token_ids=[1, 2], prompt_embeds=None, sampling_params=SamplingParams(seed=2))
    updated = stock._update_streaming_request(runner, "a", more)
    assert (updated.sampling_params.seed, updated.generator.initial_seed()) == (2, 1)


def _token_ids_in_the_first_row(llm, count):
    return llm.collective_rpc(lambda worker: worker.model_runner.input_batch.token_ids_cpu[0, :count].tolist())[0]


@pytest.mark.full
@on_lines_of("worker.stale_token_ids")
def test_embeddings_leave_the_last_requests_token_ids_in_their_row(stock):
    tokens = prompt(9)
    for one in tokens, {"prompt_embeds": torch.ones(9, HIDDEN).half()}:
        stock.generate([one], [dict(max_tokens=1)])
    assert stock.run(_token_ids_in_the_first_row, 9) == tokens


@pytest.mark.full
@pytest.mark.parametrize(
    ("question", "options"),
    [
        pytest.param(
            {"prompt_embeds": torch.ones(3, HIDDEN).half()},
            {},
            id="embeddings",
            marks=on_lines_of("worker.triton_prompt_embeds"),
        ),
        pytest.param(
            {"prompt_token_ids": [1, 2, 3]},
            dict(prompt_logprobs=1),
            id="prompt logprobs",
            marks=on_lines_of("worker.triton_prompt_logprobs"),
        ),
    ],
)
def test_a_request_that_needs_triton_ends_the_engine(dense_model, tmp_path, question, options):
    with harness.engine(dense_model, tmp_path, STOCK, skip_tokenizer_init=True, enable_prompt_embeds=True) as engine:
        assert_ends_the_engine(engine, r"triton\.cdiv|_kernel\[", question, options)


def _prompt_logprobs_of_the_base_model(llm, tokens, adapter):
    """Those of its last tokens: as each is scored when it is drawn, and in the prompt, beside an adapter's request."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    drawn = []
    for at in range(-4, 0):
        params = SamplingParams(max_tokens=1, logprob_token_ids=[tokens[at]])
        drawn.append(llm.generate({"prompt_token_ids": tokens[:at]}, params)[0].outputs[0].logprobs[0][tokens[at]])
    params, adapters = SamplingParams(max_tokens=1, prompt_logprobs=0), [LoRARequest(**adapter), None]
    _, base = llm.generate([{"prompt_token_ids": tokens}] * 2, params, lora_request=adapters)
    in_prompt = [base.prompt_logprobs[at][tokens[at]] for at in range(-4, 0)]
    return [[one.logprob for one in scores] for scores in (drawn, in_prompt)]


@pytest.mark.full
@on_lines_of("worker.lora_prompt_logprobs")
def test_prompt_logprobs_beside_an_adapter_are_wrong_or_end_the_engine(dense_model, tmp_path):
    """On our engine without the fix, since stock would also give the adapter to the base model's tokens."""
    from vllm.v1.engine.exceptions import EngineDeadError

    tiny_models.adapter(tmp_path, seed=5, with_head=True)
    adapter = dict(lora_name="head", lora_int_id=1, lora_path=str(tmp_path))
    options = dict(skip_tokenizer_init=True, enable_lora=True, max_lora_rank=8)
    with harness.engine(dense_model, tmp_path, **options, **without("worker.lora_prompt_logprobs")) as engine:
        try:
            drawn, in_prompt = engine.run(_prompt_logprobs_of_the_base_model, prompt(40), adapter)
        except EngineDeadError:
            # What lies beyond the sampled rows' adapters is unwritten memory, which may name no adapter at all.
            assert "in add_lora_logits" in engine.log()
        else:
            assert in_prompt != pytest.approx(drawn, abs=0.2)


@pytest.mark.full
@pytest.mark.parametrize(
    "fix", [pytest.param(fix, marks=on_lines_of(fix)) for fix in ("worker.pipeline_mask", "worker.async_pipeline")]
)
def test_two_stages_with_async_scheduling_give_other_tokens_than_one(dense_model, tmp_path, fix):
    """On our engine without the fix, since stock's seeds depend on the chunks."""
    prompts, answers = [prompt(length) for length in (150, 20, 97)], []
    options = dict(skip_tokenizer_init=True, max_num_batched_tokens=64, async_scheduling=True) | without(fix)
    for stages in (1, 2):
        with harness.engine(dense_model, tmp_path, EXACT, pipeline_parallel_size=stages, **options) as engine:
            answers.append(engine.tokens(prompts, [dict(seed=3, max_tokens=12, ignore_eos=True)] * 3))
    assert answers[0] != answers[1]


def _bytes_freed_at_shutdown(env, model):
    os.environ.update(env)
    from vllm import LLM

    llm = LLM(model, **harness.BASE_OPTIONS, skip_tokenizer_init=True)
    before = torch.npu.memory_allocated()
    llm.llm_engine.engine_core.shutdown()
    del llm
    gc.collect()
    return before - torch.npu.memory_allocated()


@pytest.mark.full
@on_lines_of("worker.kept_kv_cache")
@pytest.mark.parametrize("stock", [False, True], ids=["ours", "stock"])
def test_the_kv_cache_outlives_a_shutdown(stock, dense_model):
    env = IN_PROCESS | (STOCK if stock else {})
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        freed = pool.submit(_bytes_freed_at_shutdown, env, str(dense_model)).result(harness.TIMEOUT)
    # Two layers, with keys and values of two heads of 128.
    kv_bytes = harness.BASE_OPTIONS["num_gpu_blocks_override"] * BLOCK * 2 * 2 * 2 * 128 * 2
    assert (freed >= kv_bytes) != stock
