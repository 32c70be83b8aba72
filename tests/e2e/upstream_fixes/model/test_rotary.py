"""Rotary embeddings and encoders' scales are right, and only a model whose KV has changed gets a new namespace."""

import math

import pytest
import torch

from rigs.harness import LINE
from tests.e2e.upstream_fixes.model.support import (
    PLAIN,
    SECTIONS,
    YARN,
    encoder_error,
    fix,
    rope,
    rotation_error,
    yarn_error,
)

ROUNDING = 0.01


@pytest.mark.parametrize("in_halves", [True, False])
@pytest.mark.parametrize("is_multimodal", [False, True])
@pytest.mark.parametrize(("head_size", "width"), [(128, 128), (128, 64), (256, 64), (64, 64), (128, 32)])
def test_either_pairing_is_right_at_any_size(building, head_size, width, is_multimodal, in_halves):
    parameters = PLAIN | dict(partial_rotary_factor=width / head_size)
    if is_multimodal:
        parameters["mrope_section"] = [width // 8, 3 * width // 16, 3 * width // 16]
    layer = rope(config := building(), parameters, head_size, in_halves)
    was_wrong = not in_halves and width != 32 and (is_multimodal or head_size != 64)
    assert fix(config, layer) == ({"adjacent pairs are rotated"} if was_wrong else set())
    assert rotation_error(layer) < ROUNDING


@pytest.mark.full
@pytest.mark.line("0.23", "0.30")
@pytest.mark.parametrize(
    "parameters", [PLAIN, pytest.param(YARN, marks=pytest.mark.line("0.30"))], ids=["plain", "yarn"]
)
def test_a_repaired_layer_traces_as_one_graph(building, monkeypatch, parameters):
    """A card compiles a model, which the stand-in does not. So this runs on the host, with an idle operator."""
    from vllm_ascend._310p.ops import rotary_embedding as on_310p

    layer = rope(config := building(), parameters | dict(partial_rotary_factor=0.5), in_halves=False)
    fix(config, layer)
    monkeypatch.setattr(on_310p.torch_npu, "npu_apply_rotary_pos_emb", lambda query, key, *_, **__: (query, key))
    with torch.device("cpu"):
        positions, query, key = torch.arange(5), torch.randn(5, 512), torch.randn(5, 256)
        traced = torch.compile(layer.cpu(), fullgraph=True, dynamic=True, backend="eager")
        assert all(map(torch.equal, traced(positions, query, key), (query, key)))


@pytest.mark.parametrize("given", [{}, dict(truncate=True), dict(truncate=False)], ids=str)
def test_yarn_is_truncated_unless_the_model_says_otherwise(building, given):
    layer = rope(config := building(), YARN | given)
    assert fix(config, layer) == (set() if given else {"YaRN is truncated"})
    assert yarn_error(layer, YARN | given) < ROUNDING and rotation_error(layer) < ROUNDING


def test_yarn_with_m_rope_stretches_the_same_frequencies(building):
    layer = rope(config := building(), YARN | SECTIONS)
    assert fix(config, layer) == {"YaRN has the trained length"}
    assert yarn_error(layer, YARN) < ROUNDING and rotation_error(layer) < ROUNDING
    assert len(layer.cos_sin_cache) == 4 * YARN["factor"] * YARN["original_max_position_embeddings"]


@pytest.mark.parametrize(
    ("given", "is_the_default"),
    [
        (dict(attention_factor=1.0), False),
        (dict(mscale=1.0, mscale_all_dim=0.5), False),
        (dict(attention_factor=1 + 0.1 * math.log(YARN["factor"])), True),
    ],
    ids=str,
)
def test_yarn_has_the_magnitude_that_the_model_gives(building, given, is_the_default):
    config, parameters = building(), YARN | dict(truncate=True) | given
    config.model_config.hf_text_config.rope_parameters = parameters
    layer = rope(config, parameters)
    assert bool(fix(config, layer)) == (LINE == "0.23" and not is_the_default)
    assert yarn_error(layer, parameters) < ROUNDING and rotation_error(layer) < ROUNDING


@pytest.mark.parametrize("in_halves", [True, False])
@pytest.mark.parametrize("other", [PLAIN | dict(rope_theta=1e6), YARN, dict(PLAIN, rope_type="proportional")], ids=str)
def test_layers_with_different_tables_each_use_their_own(building, other, in_halves):
    config = building()
    other = other | dict(partial_rotary_factor=0.5) if other["rope_type"] == "proportional" else other
    layers = [rope(config, parameters, in_halves=in_halves) for parameters in (PLAIN, other)]
    repairs = fix(config, *layers)
    assert max(map(rotation_error, layers)) < ROUNDING
    assert other["rope_type"] != "default" or "each layer has its own rotary table" in repairs


def test_layers_with_equal_tables_were_right_already(building):
    config = building()
    first, second = rope(config), rope(config, PLAIN | dict(partial_rotary_factor=1.0))
    assert first is not second and fix(config, first, second) == set()


@pytest.mark.parametrize("in_halves", [True, False])
def test_a_vision_model_needs_no_m_rope(building, vision_model, in_halves):
    layer = rope(config := building(model=vision_model), in_halves=in_halves)
    assert fix(config, layer) == set()
    assert rotation_error(layer) < ROUNDING


@pytest.mark.parametrize("scale", [None, 64**-0.5, 1.0])
def test_an_encoder_has_its_own_scale(building, scale):
    from vllm.model_executor.layers.attention import MMEncoderAttention

    config = building()
    layer = MMEncoderAttention(2, 64, scale)
    assert fix(config, layer) == ({"an encoder has its own scale"} if scale == 1 else set())
    assert encoder_error(layer, scale) < ROUNDING
