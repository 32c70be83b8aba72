"""The size of the KV cache, on a simulated chip that runs out of memory as a real one does."""

import os
import re
from typing import NamedTuple

import psutil
import pytest

from rigs import harness
from rigs.tiers import IS_SIMULATED, prompt
from rigs.tiny_models import HYBRID_OPTIONS

MIB = 1 << 20
STOCK = {"VLLM_ASCEND_CACHE_ENABLE": "0"}
OPTIONS = dict(num_gpu_blocks_override=None, gpu_memory_utilization=0.9, max_num_seqs=4, enable_prefix_caching=True)
MODELS = {"dense": dict(skip_tokenizer_init=True), "hybrid": HYBRID_OPTIONS, "vision": {}, "real": {}}
GRAPHS = dict(
    enforce_eager=False, compilation_config=dict(cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[1, 4])
)
WIDE = dict(hf_overrides=dict(vocab_size=65536), load_format="dummy")
simulated = pytest.mark.skipif(not IS_SIMULATED, reason="It needs a chip of a given size.")


class Sizes(NamedTuple):
    num_blocks: int
    log: str

    def mib(self, pattern):
        return float(re.search(pattern.format(r"(\S+) GiB"), self.log)[1]) * 1024


def _num_blocks(llm):
    return llm.llm_engine.vllm_config.cache_config.num_gpu_blocks


@pytest.fixture
def sizes(request, tmp_path_factory):
    def start(name, chip_mib, env=(), run=lambda engine: None, **options):
        model = harness.REAL_MODEL if name == "real" else request.getfixturevalue(f"{name}_model")
        env = {"NPU_STANDIN_MEMORY_MIB": str(chip_mib)} | dict(env)
        with harness.engine(model, tmp_path_factory.mktemp(name), env, **OPTIONS | MODELS[name] | options) as engine:
            run(engine)
            return Sizes(engine.run(_num_blocks), engine.log())

    return start


def worst_steps(length, num_requests=4, prompt_logprobs=True):
    """The longest prompt, and then a full batch that shares it, so that every context is the longest."""

    def run(engine):
        shared, options = prompt(length - 140), dict(top_p=0.99, logprobs=20, repetition_penalty=1.1, max_tokens=2)
        first = options | dict(prompt_logprobs=20 if prompt_logprobs else None)
        assert engine.tokens([shared + prompt(138)], [first])[0]
        outputs = engine.tokens([shared + prompt(138) for _ in range(num_requests)], [options] * num_requests)
        assert all(outputs)

    return run


@pytest.mark.parametrize("name", [pytest.param("dense", marks=pytest.mark.full), "hybrid"])
def test_the_flag_is_honoured(sizes, name):
    asked = sizes(name, 1024, run=worst_steps(1024, prompt_logprobs=False), kv_cache_memory_bytes=300 * MIB)
    assert 290 < asked.mib("cache takes {}") < 303
    assert "trial" not in asked.log


@pytest.mark.full
@pytest.mark.parametrize("name", ["dense", "vision"])
@pytest.mark.parametrize("options", [dict(kv_cache_memory_bytes=20 * MIB), GRAPHS], ids=["few blocks", "graphs"])
def test_the_log_gives_the_size_of_the_blocks(sizes, name, options):
    found = sizes(name, 1024, **options)
    # A block has K and V for 128 tokens, in two layers of two heads.
    assert found.mib("cache takes {}") == pytest.approx(found.num_blocks * 2 * 128 * 2 * 2 * 128 * 2 / MIB, abs=6)


@pytest.mark.full
def test_a_size_that_cannot_fit_is_refused(sizes):
    with pytest.raises(AssertionError, match=r"--kv-cache-memory-bytes \d+ .* does not fit: .* has room for \d+"):
        sizes("dense", 1024, kv_cache_memory_bytes=(1024 if IS_SIMULATED else 1 << 20) * MIB)


@simulated
@pytest.mark.parametrize(
    ("name", "length", "options"),
    [
        pytest.param("dense", 1280, WIDE | dict(max_num_batched_tokens=1280), id="prompt logprobs"),
        pytest.param("dense", 12288, dict(max_num_batched_tokens=512), id="attention", marks=pytest.mark.full),
        pytest.param("dense", 256, WIDE | dict(max_num_seqs=128), id="the sampler", marks=pytest.mark.full),
        pytest.param("dense", 1024, WIDE | GRAPHS, id="graphs", marks=pytest.mark.full),
        pytest.param("hybrid", 2048, dict(max_num_batched_tokens=2048), id="hybrid", marks=pytest.mark.full),
        pytest.param("dense", 1024, WIDE | dict(tensor_parallel_size=2), id="two ranks", marks=pytest.mark.full),
    ],
)
def test_the_worst_step_fits_in_what_was_measured_with_hardly_any_margin(sizes, name, length, options):
    run = worst_steps(length, options.get("max_num_seqs", 4), prompt_logprobs=length < 10_000)
    env = {"VLLM_ASCEND_CACHE_KV_MARGIN": "16MiB"}
    tight = sizes(name, 1536, env, run, gpu_memory_utilization=0.999, max_model_len=length, **options)
    assert tight.mib("measured, of {}") > 64
    assert "would end the engine" not in tight.log
    if name == "dense":
        assert tight.mib("{} stays unused") < 64


@simulated
@harness.full_except_on("0.23")
def test_by_default_the_cache_takes_all_but_the_worst_step_and_2_gib(sizes):
    default = sizes("dense", 5120, run=worst_steps(1024))
    assert "keeps vllm-ascend's size" not in default.log
    beyond_the_utilisation = 512
    assert 2048 - 16 < default.mib("{} stays unused") - beyond_the_utilisation < 2048 + 64


@simulated
@pytest.mark.full
def test_on_a_chip_of_12_gib_the_pool_is_half_as_large_again_and_the_longest_prompt_fits(sizes):
    options = dict(max_model_len=8192, max_num_batched_tokens=2048, max_num_seqs=32)
    stock = sizes("real", 12288, STOCK, **options)
    ours = sizes("real", 12288, run=worst_steps(8192, 32, prompt_logprobs=False), **options)
    assert ours.num_blocks >= 1.5 * stock.num_blocks


@simulated
@pytest.mark.full
@pytest.mark.parametrize("name", ["dense", "hybrid"])
def test_the_pool_is_never_smaller_than_stocks(sizes, name):
    ours = sizes(name, 1024)
    assert ours.num_blocks >= sizes(name, 1024, STOCK).num_blocks
    assert "keeps vllm-ascend's size, since that leaves no more than the worst step and its margin" in ours.log


@simulated
@pytest.mark.full
def test_stocks_size_stays_where_the_trial_runs_out_of_memory(sizes):
    ours = sizes("dense", 5120, max_model_len=5120, max_num_batched_tokens=5120, max_logprobs=-1, **WIDE)
    assert "keeps vllm-ascend's size, since the trial of the worst step failed with OutOfMemoryError" in ours.log
    assert 2048 < ours.mib("cache takes {}") < 2304


@simulated
@pytest.mark.full
def test_stocks_size_stays_where_the_encoder_was_not_measured(sizes):
    assert "size, since --skip-mm-profiling" in sizes("vision", 1024, skip_mm_profiling=True).log


@simulated
@pytest.mark.full
def test_stocks_size_stays_on_a_device_that_shares_the_hosts_ram(sizes, tmp_path):
    """vllm-ascend takes it for one if `lspci` lists no accelerator, and then counts the host's memory."""
    (tmp_path / "lspci").write_text("#!/bin/sh\n")
    (tmp_path / "lspci").chmod(0o755)
    memory = psutil.virtual_memory()
    chip_mib = (memory.total - memory.available) // MIB + 2048
    ours = sizes("dense", chip_mib, {"PATH": f"{tmp_path}:{os.environ['PATH']}"}, gpu_memory_utilization=0.99)
    assert "size, since the device shares the host's RAM" in ours.log
