"""The size of the KV cache, on a simulated chip that runs out of memory as a real one does."""

import re

import pytest

from rigs import harness
from rigs.tiers import IS_SIMULATED, prompt
from rigs.tiny_models import HYBRID_OPTIONS

MIB = 1 << 20
CHIP = {"NPU_STANDIN_MEMORY_MIB": "1024"}
OPTIONS = dict(num_gpu_blocks_override=None, gpu_memory_utilization=0.9, max_num_seqs=4)
MODELS = {"dense": dict(skip_tokenizer_init=True), "hybrid": HYBRID_OPTIONS | dict(enable_prefix_caching=True)}
each_model = pytest.mark.parametrize("name", [pytest.param("dense", marks=pytest.mark.full), "hybrid"])


def sizes(request, name, directory, env=(), **options):
    """What the log says that the cache takes and that stays unused, in MiB, after the largest steps have run."""
    directory.mkdir()
    model = request.getfixturevalue(f"{name}_model")
    with harness.engine(model, directory, CHIP | dict(env), **OPTIONS | MODELS[name] | options) as engine:
        outputs = engine.tokens([prompt(1000) for _ in range(4)], [dict(top_p=0.99, logprobs=1, max_tokens=2)] * 4)
        assert all(outputs)
        taken, unused, advice = re.search(
            r"cache takes (\S+) GiB .* and (\S+) GiB stays unused(.*)", engine.log()
        ).groups()
    assert ("KV_MARGIN" in advice) == (not env and not options)
    return float(taken) * 1024, float(unused) * 1024


@each_model
def test_the_flag_is_honoured(request, name, tmp_path):
    taken, _ = sizes(request, name, tmp_path / "asked", kv_cache_memory_bytes=300 * MIB)
    assert 290 < taken < 303


@pytest.mark.full
def test_a_size_that_cannot_fit_is_refused(request, tmp_path):
    with pytest.raises(AssertionError, match=r"--kv-cache-memory-bytes \d+ .* does not fit: .* has room for \d+"):
        sizes(request, "dense", tmp_path / "asked", kv_cache_memory_bytes=(1024 if IS_SIMULATED else 1 << 20) * MIB)


@pytest.mark.full
def test_a_margin_claims_most_of_what_stock_leaves_unused(request, tmp_path):
    halved, unused = sizes(request, "dense", tmp_path / "stock")
    whole, left = sizes(request, "dense", tmp_path / "margin", {"VLLM_ASCEND_CACHE_KV_MARGIN": "32MiB"})
    assert unused > halved
    assert 1.7 * halved < whole < 2 * halved
    assert left >= 32
