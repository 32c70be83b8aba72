"""Generate, shut down at once, start again, generate: dense and hybrid, on one rank and on two."""

import pytest

from rigs.harness import full_except_on
from rigs.tiers import EXACT, ask, count, disk, prompt, start, wipe
from rigs.tiny_models import HYBRID_OPTIONS
from tests.e2e.test_speculation import NGRAM

MODELS = {"dense": dict(skip_tokenizer_init=True), "hybrid": HYBRID_OPTIONS}


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        pytest.param("dense", 1, marks=full_except_on("0.30")),
        *(pytest.param(*case, marks=pytest.mark.full) for case in [("dense", 2), ("hybrid", 1), ("hybrid", 2)]),
    ],
)
def test_a_prompt_is_computed_once(request, name, ranks, tmp_path):
    model, env = request.getfixturevalue(f"{name}_model"), EXACT | disk(tmp_path / "disk")
    options = MODELS[name] | dict(tensor_parallel_size=ranks, max_num_batched_tokens=256, kv_offloading_size=0.25)
    early, last = prompt(520), prompt(520)
    with start(model, tmp_path / "before", env, **options) as engine:
        wipe(engine, value=0)
        first, _ = ask(engine, early)
        wipe(engine, value=0)
        assert ask(engine, early) == (first, 512) and count(engine, "host", "hits") == 512
        assert 0.24 * 2**30 < count(engine, "host", "capacity_bytes") <= 0.25 * 2**30
        second, _ = ask(engine, last, max_tokens=1)
        stored = engine.probe("stored_digests")
    with start(model, tmp_path / "after", env, **options) as engine:
        wipe(engine, value=0)
        assert ask(engine, early) == (first, 512)
        for loaded_here, stored_here in zip(engine.probe("loaded_digests"), stored, strict=True):
            assert all(group and set(group) <= set(old) for group, old in zip(loaded_here, stored_here, strict=True))
        assert ask(engine, last, max_tokens=1) == (second, 512) and count(engine, "disk", "hits") == 1024


@pytest.mark.full
@pytest.mark.line("0.23", "0.30")
def test_n_gram_drafts_leave_right_blocks(dense_model, tmp_path):
    """The second block ends within the answer, where drafts were rejected."""
    tokens, options = prompt(5) * 48, MODELS["dense"] | dict(kv_offloading_size=0.05, speculative_config=NGRAM)
    with start(dense_model, tmp_path, EXACT, **options) as engine:
        (output,) = engine.tokens(
            [tokens], [dict(seed=0, max_tokens=40, ignore_eos=True, allowed_token_ids=tokens[:5])]
        )
        assert (
            0
            < engine.metric("vllm:spec_decode_num_accepted_tokens")
            < engine.metric("vllm:spec_decode_num_draft_tokens")
        )
        wipe(engine)
        restored, cached = ask(engine, tokens + output)
        assert cached == count(engine, "host", "hits") == 256
        assert ask(engine, {"prompt_token_ids": tokens + output, "cache_salt": "computed"}) == (restored, 0)
