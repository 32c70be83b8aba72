"""What a model's attention layers ask for is served, limited to where it is right, or refused with its cause."""

from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf

from rigs import tiny_models
from rigs.harness import BASE_OPTIONS
from rigs.tiny_models import WINDOW
from vllm_ascend_cache.settings import SettingError
from vllm_ascend_cache.upstream_fixes import table

LENGTH = BASE_OPTIONS["max_model_len"]


@pytest.fixture(scope="module")
def windowed_model(tmp_path_factory):
    tiny_models.sliding_window(directory := tmp_path_factory.mktemp("window"))
    return directory


@pytest.fixture
def windowed(configure, windowed_model):
    return partial(configure, model=windowed_model, skip_tokenizer_init=True)


@pytest.mark.parametrize("length", [None, -1])
def test_the_default_length_is_limited_to_a_window_and_the_log_says_so(windowed, length):
    config, (warning, line) = windowed(max_model_len=length, kv_offloading_size=1)
    config.__post_init__()  # As the engine does.
    assert (config.model_config.max_model_len, config.model_config.original_max_model_len) == (WINDOW, length)
    assert f"limited to {WINDOW}" in warning and "sliding window" in warning and "KV tiers (host)" in line


def test_a_length_within_the_window_is_kept_and_a_longer_one_refused(windowed):
    for length in WINDOW - 1, WINDOW:
        config, (_,) = windowed(max_model_len=length)
        assert config.model_config.max_model_len == length
    with pytest.raises(SettingError, match=f"--max-model-len {WINDOW + 1} would give wrong .* Use {WINDOW} or less"):
        windowed(max_model_len=WINDOW + 1)


def test_a_window_counts_only_if_some_layer_has_it(configure, tmp_path):
    def length(*kinds):
        window = dict(use_sliding_window=True, sliding_window=WINDOW, layer_types=list(kinds), num_hidden_layers=2)
        hf.Qwen3Config(architectures=["Qwen3ForCausalLM"], max_position_embeddings=512, **window).save_pretrained(
            directory := tmp_path / kinds[0]
        )
        return configure(model=directory, skip_tokenizer_init=True, max_model_len=None)[0].model_config.max_model_len

    assert [length(kind, "full_attention") for kind in ("sliding_attention", "full_attention")] == [WINDOW, 512]


def checked(config, kind="Attention", **options):
    """A layer of that kind, after a plain one, in a model that the fixes have looked at."""
    from vllm.model_executor.layers import attention

    plain = attention.Attention(4, 128, 0.1, prefix="0")
    layer = getattr(attention, kind)(4, 128, 0.1, prefix="1", **options)
    table.install(table.Place.LAYERS, torch.nn.Sequential(plain, layer), config)
    return layer


REFUSED = {
    f"a sliding window of {LENGTH - 1} tokens .pass --max-model-len": dict(per_layer_sliding_window=LENGTH - 1),
    "attention in chunks of 256 tokens": dict(kind="ChunkedLocalAttention", attention_chunk_size=256),
    "ALiBi slopes": dict(alibi_slopes=[0.5] * 4),
    "attention sinks": dict(sinks=torch.zeros(4)),
    "a soft cap": dict(logits_soft_cap=30.0),
    "another layer's keys and values": dict(kv_sharing_target_layer_name="0"),
    "cross-attention": dict(kind="CrossAttention"),
    "attention in both directions, in a model that generates": dict(kind="EncoderOnlyAttention"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_the_backend_would_ignore_is_refused_with_the_layer_that_asks(building, cause):
    with pytest.raises(SettingError, match=f"310P: 1 asks for {cause}"):
        checked(building(), **REFUSED[cause])


@pytest.mark.parametrize("options", [{}, dict(logits_soft_cap=0), dict(sinks=None)], ids=str)
def test_a_feature_that_is_switched_off_is_not_refused(building, options):
    checked(building(), **options)


def test_a_window_that_no_request_can_fill_is_dropped(building):
    layer = checked(building(), per_layer_sliding_window=LENGTH)
    assert layer.sliding_window is None and layer.impl.sliding_window is None


def test_an_encoder_may_look_both_ways(building):
    checked(building(runner="pooling"), "EncoderOnlyAttention")


def test_an_encoder_may_not_have_a_window(building):
    with pytest.raises(SettingError, match="1 asks for a sliding window of 64"):
        checked(building(runner="pooling"), "EncoderOnlyAttention", per_layer_sliding_window=64)


@pytest.mark.parametrize("is_text_only", [False, True])
def test_attention_within_an_image_is_refused_unless_there_are_no_images(building, vision_model, is_text_only):
    config = building(model=vision_model, language_model_only=is_text_only)
    with mock.patch.object(type(config.model_config), "is_mm_prefix_lm", True):
        if is_text_only:
            checked(config)
        else:
            with pytest.raises(SettingError, match="0 asks for attention in both directions within an image"):
                checked(config)
