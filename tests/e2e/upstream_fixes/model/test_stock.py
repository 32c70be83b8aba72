"""Bugs of the stock layers. When a test fails, upstream has fixed its bug, and our fix can go."""

from types import SimpleNamespace

import pytest
import torch
import transformers as hf

from tests.e2e.upstream_fixes.model.support import (
    PLAIN,
    SECTIONS,
    YARN,
    encoder_error,
    rope,
    rotation_error,
    yarn_error,
)
from tests.e2e.upstream_fixes.support import on_lines_of


@pytest.fixture
def config(building):
    return building(is_stock=True)


def attended(config, name, **options):
    """What a layer makes of one prompt of nine tokens."""
    from vllm.model_executor.layers.attention import Attention
    from vllm_ascend._310p.attention.attention_mask import AttentionMaskBuilder310
    from vllm_ascend.attention.attention_v1 import AscendAttentionState

    torch.manual_seed(0)
    query, key, value = torch.randn(3, 9, 4, 128, device="cpu").to("npu")
    prompt = SimpleNamespace(
        attn_state=AscendAttentionState.PrefillNoCache,
        attn_mask=AttentionMaskBuilder310(query.device, 128).get_attention_mask(True, config.model_config),
        seq_lens=torch.tensor([9], dtype=torch.int32, device="cpu"),
    )
    backend = Attention(4, 128, 0.1, prefix=name, **options).impl
    with torch.device("cpu"):
        return backend.forward_impl(query, key, value, (), prompt, torch.empty_like(query)).tolist()


@on_lines_of("model.sliding_window")
def test_a_window_changes_nothing(config):
    assert attended(config, "0") == attended(config, "1", per_layer_sliding_window=2)


@on_lines_of("model.ignored_attention")
def test_neither_do_slopes_sinks_a_soft_cap_or_another_layers_cache(config):
    options = dict(alibi_slopes=[0.5] * 4, sinks=torch.ones(4), logits_soft_cap=0.5, kv_sharing_target_layer_name="0")
    assert attended(config, "0") == attended(config, "1", **options)


@on_lines_of("model.ignored_attention")
def test_a_model_that_generates_always_gets_the_causal_mask(config):
    from vllm_ascend._310p.attention.attention_mask import AttentionMaskBuilder310

    masks = AttentionMaskBuilder310(torch.device("npu"), 128)
    assert masks.get_attention_mask(False, config.model_config) is masks.get_attention_mask(True, config.model_config)


@on_lines_of("model.adjacent_pairs")
@pytest.mark.parametrize("sections", [{}, SECTIONS], ids=str)
def test_adjacent_pairs_need_a_mode_that_the_operator_lacks(config, sections):
    with pytest.raises(RuntimeError, match="'interleave': a 310P has only 'half'"):
        rotation_error(rope(config, PLAIN | sections, in_halves=False))


@on_lines_of("model.yarn_truncation")
def test_yarn_is_not_truncated(config):
    layer = rope(config, YARN)
    assert yarn_error(layer, YARN | dict(truncate=False)) < 0.01 and yarn_error(layer, YARN) > 0.1


@on_lines_of("model.yarn_with_m_rope")
def test_yarn_with_m_rope_takes_four_times_the_trained_length(config):
    layer = rope(config, YARN | SECTIONS)
    assert yarn_error(layer, YARN | dict(original_max_position_embeddings=4096)) < 0.01 < 1 < yarn_error(layer, YARN)


@on_lines_of("model.yarn_magnitude")
def test_yarn_ignores_an_attention_factor(config):
    assert yarn_error(rope(config, YARN | dict(truncate=True, attention_factor=2.0)), YARN) < 0.01


@on_lines_of("model.missing_rotary_operator")
def test_yarn_calls_an_operator_that_is_not_there(config):
    with pytest.raises(AttributeError, match="npu_mrope"):
        rotation_error(rope(config, YARN))


@on_lines_of("model.shared_rotary_table")
def test_a_second_rotary_embedding_gets_the_first_ones_angles(config):
    first, second = rope(config), rope(config, PLAIN | dict(rope_theta=1e6))
    assert rotation_error(first) < 0.01 and rotation_error(second) > 1


@on_lines_of("model.vision_scale")
def test_an_encoder_gets_the_usual_scale(config):
    from vllm.model_executor.layers.attention import MMEncoderAttention

    assert encoder_error(MMEncoderAttention(2, 64, scale=1.0), scale=None) < 0.01


@on_lines_of("model.paddleocr_config")
def test_paddleocrs_text_model_names_another_configuration():
    with pytest.raises(ValueError, match="`config_class` attribute that is not consistent"):
        hf.AutoModel.register(hf.PaddleOCRTextConfig, hf.PaddleOCRTextModel, exist_ok=True)


@on_lines_of("model.foreign_m_rope")
def test_the_runner_needs_a_layer_for_m_rope(config):
    from vllm_ascend._310p.ops.rotary_embedding import prepare_mrope_cos_sin_slices_from_runner

    with pytest.raises(StopIteration):
        prepare_mrope_cos_sin_slices_from_runner(SimpleNamespace(model=torch.nn.Module()), torch.zeros(3, 1))
