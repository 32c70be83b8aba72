"""Whole models that stock answers wrongly, held against transformers: computed, and then restored from a disk."""

import pytest
import torch
import transformers as hf

from rigs import harness
from rigs.lookup import VOCAB
from rigs.tiers import BLOCK, EXACT, ask, count, disk, entries, prompt, start, wipe
from rigs.tiny_models import HEADS, SIZES
from tests.e2e.upstream_fixes.model.support import PLAIN, YARN
from tests.e2e.upstream_fixes.support import without

COMMON = dict(vocab_size=VOCAB, num_hidden_layers=2, head_dim=128, pad_token_id=0, eos_token_id=1, **SIZES, **HEADS)
LENGTH = 600
GRAPHS = dict(
    enforce_eager=False, compilation_config=dict(cudagraph_mode="FULL_DECODE_ONLY", cudagraph_capture_sizes=[1])
)
SHORT_YARN = YARN | dict(rope_theta=1e3, original_max_position_embeddings=256)
HALF_M_ROPE = PLAIN | dict(partial_rotary_factor=0.5, mrope_section=[8, 12, 12])
MODELS = {
    "yarn in a window": lambda: hf.MistralConfig(
        sliding_window=LENGTH + 4, rope_parameters=dict(SHORT_YARN), max_position_embeddings=1024, **COMMON
    ),
    "adjacent pairs": lambda: hf.GlmConfig(max_position_embeddings=1024, **COMMON),
    "adjacent pairs in M-RoPE": lambda: hf.Glm4vConfig(
        text_config=dict(COMMON, hidden_size=512, max_position_embeddings=1024, rope_parameters=dict(HALF_M_ROPE)),
        vision_config=dict(depth=1, num_heads=2, out_hidden_size=512, **SIZES),
    ),
}


def save(config, directory):
    torch.manual_seed(0)
    kind = hf.AutoModelForImageTextToText if config.sub_configs else hf.AutoModelForCausalLM
    kind.from_config(config).half().save_pretrained(directory)
    return kind.from_pretrained(directory, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def error(reference, tokens, answer):
    rows = reference(torch.tensor([tokens + [token for token, _ in answer]])).logits[0, len(tokens) - 1 : -1]
    return max(abs(row[token] - logprob) for row, (token, logprob) in zip(rows.log_softmax(-1), answer, strict=True))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("yarn in a window", {}, marks=harness.full_except_on("0.30"), id="yarn in a window"),
        pytest.param("yarn in a window", GRAPHS, marks=pytest.mark.full, id="yarn in graphs"),
        pytest.param("adjacent pairs", GRAPHS, marks=pytest.mark.full, id="adjacent pairs in graphs"),
        pytest.param(
            "adjacent pairs in M-RoPE",
            GRAPHS | dict(language_model_only=True),
            marks=pytest.mark.full,
            id="M-RoPE in graphs",
        ),
    ],
)
def test_a_model_is_right_at_its_default_length_and_has_tiers(name, options, tmp_path):
    reference, tokens = save(MODELS[name](), model := tmp_path / "model"), prompt(LENGTH)
    options = options | dict(skip_tokenizer_init=True, max_model_len=None, kv_offloading_size=0.05)
    with start(model, tmp_path, EXACT, **options) as engine:
        computed, _ = ask(engine, tokens)
        assert error(reference, tokens, computed) < 0.03
        wipe(engine)
        assert ask(engine, tokens) == (computed, 4 * BLOCK) and count(engine, "host", "hits") == 4 * BLOCK


@pytest.mark.full
@pytest.mark.line("0.23")
def test_what_was_stored_without_a_fix_misses(tmp_path):
    reference, tokens = save(MODELS["yarn in a window"](), model := tmp_path / "model"), prompt(LENGTH)
    env, options = EXACT | disk(tmp_path / "disk"), dict(skip_tokenizer_init=True, max_model_len=None)
    with start(model, tmp_path / "before", env, **options, **without("model.yarn_truncation")) as engine:
        assert error(reference, tokens, ask(engine, tokens)[0]) > 0.03
    assert entries(tmp_path / "disk")
    for name, expected in ("after", 0), ("again", 4 * BLOCK):
        with start(model, tmp_path / name, env, **options) as engine:
            answer, cached = ask(engine, tokens)
            assert cached == expected and error(reference, tokens, answer) < 0.03


@pytest.mark.full
def test_a_refusal_stops_start_up_with_its_cause(tmp_path):
    save(hf.BloomConfig(vocab_size=VOCAB, hidden_size=256, n_layer=1, n_head=4), model := tmp_path / "model")
    with (
        pytest.raises(AssertionError, match="initialization failed"),
        harness.engine(model, tmp_path, skip_tokenizer_init=True),
    ):
        pass
    assert "self_attention.attn asks for ALiBi slopes" in (tmp_path / "engine.log").read_text()
