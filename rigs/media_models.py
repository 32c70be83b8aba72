"""Small models of media besides Qwen3's, with a tokenizer of bytes. Without `weights`, only a front end can start."""

import re

import pytest
import torch
import transformers as hf
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from rigs.harness import LINE
from rigs.media import pixels, sound
from rigs.tiny_models import SIZES

CLIP = "<|vision_bos|><|VIDEO|><|vision_eos|>"
SOUND = "<|audio_bos|><|AUDIO|><|audio_eos|>"
_TEXT = SIZES | dict(hidden_size=256, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2)
_MROPE = dict(rope_type="default", rope_theta=1e6, mrope_section=[16, 24, 24])
_QWEN_TOWER = SIZES | dict(depth=1, num_heads=2, out_hidden_size=256, fullatt_block_indexes=[0])
_TILE = {"height": 64, "width": 64}
_TILE_TOWER = SIZES | dict(hidden_act="gelu", num_hidden_layers=2, num_attention_heads=2, image_size=64, patch_size=16)


def clips(*parts, text=CLIP, **options):
    """A prompt for `omni`. Each part is the seed of a clip's pictures, and the seconds of its sound."""
    videos = [pixels(seed, 4, 56, 56, 3) for seed, _ in parts]
    return {
        "prompt": text * len(parts),
        "multi_modal_data": {"video": videos, "audio": [sound(seconds, seconds) for _, seconds in parts]},
        "mm_processor_kwargs": {"use_audio_in_video": True} | options,
    }


def omni(directory, weights=True):
    """Qwen2.5-Omni, which can interleave a video with its sound."""
    marks = {f"{name}_token": f"<|{name.upper()}|>" for name in ("image", "audio", "video")}
    marks |= {f"{kind}_{end}_token": f"<|{kind}_{end}|>" for kind in ("vision", "audio") for end in ("bos", "eos")}
    words, ids = _tokenizer(marks)
    hf.Qwen2_5OmniProcessor(*_qwen_parts(), hf.WhisperFeatureExtractor(feature_size=128), words).save_pretrained(
        directory
    )
    thinker = {f"{name}_token_index": ids[f"{name}_token"] for name in ("image", "audio", "video")}
    for kind in "audio", "vision":
        thinker[f"{kind}_start_token_id"] = ids[f"{kind}_bos_token"]
        thinker[f"{kind}_end_token_id"] = ids[f"{kind}_eos_token"]
    ear = dict(d_model=64, encoder_layers=1, encoder_attention_heads=1, encoder_ffn_dim=64, output_dim=256)
    text = _TEXT | dict(vocab_size=len(words), rope_parameters=_MROPE)
    thinker |= dict(text_config=text, vision_config=_QWEN_TOWER, audio_config=ear)
    config = hf.Qwen2_5OmniConfig(thinker_config=thinker, enable_audio_output=False)
    _save(hf.Qwen2_5OmniForConditionalGeneration, config, directory, weights)


def qwen2_5_vl(directory, weights=True):
    marks = {f"{name}_token": f"<|{name}_pad|>" for name in ("image", "video")}
    words, ids = _tokenizer(marks | {f"vision_{end}_token": f"<|vision_{end}|>" for end in ("start", "end")})
    images, videos = _qwen_parts()
    hf.Qwen2_5_VLProcessor(images, words, videos).save_pretrained(directory)
    text = _TEXT | dict(vocab_size=len(words), rope_parameters=_MROPE)
    ids = {f"{name}_id": token for name, token in ids.items()}
    config = hf.Qwen2_5_VLConfig(text_config=text, vision_config=_QWEN_TOWER, **ids)
    _save(hf.Qwen2_5_VLForConditionalGeneration, config, directory, weights)


def llava(directory, weights=True):
    """Its encoder takes one tile of one size."""
    _need_llava()
    words, ids = _tokenizer({"image_token": "<image>"})
    images = hf.CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=_TILE)
    layout = dict(patch_size=16, vision_feature_select_strategy="default", num_additional_image_tokens=1)
    hf.LlavaProcessor(images, words, **layout).save_pretrained(directory)
    # With heads of 128, vllm-ascend's rotary embedding fails at start-up for this model.
    text = hf.LlamaConfig(vocab_size=len(words), head_dim=64, **_TEXT)
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**_TILE_TOWER), text_config=text, image_token_index=ids["image_token"]
    )
    if model := _save(hf.LlavaForConditionalGeneration, config, directory, weights):
        tensors = {_published(name): weight.detach().clone() for name, weight in model.named_parameters()}
        save_file(tensors, directory / "model.safetensors", {"format": "pt"})


def onevision(directory, weights=True):
    """LLaVA-OneVision. Before 0.35, vLLM counts a video's tokens from its frames as they came."""
    _need_llava()
    words, ids = _tokenizer({"image_token": "<image>", "video_token": "<video>"})
    grids = dict(image_grid_pinpoints=[[64, 64], [64, 128], [128, 64], [128, 128]])
    images, videos = hf.LlavaOnevisionImageProcessor(size=_TILE, **grids), hf.LlavaOnevisionVideoProcessor(size=_TILE)
    layout = dict(num_image_tokens=16, vision_feature_select_strategy="full")
    hf.LlavaOnevisionProcessor(images, words, videos, **layout).save_pretrained(directory)
    ids = {f"{name}_index": token for name, token in ids.items()}
    text, tower = hf.Qwen2Config(vocab_size=len(words), **_TEXT), hf.SiglipVisionConfig(**_TILE_TOWER)
    config = hf.LlavaOnevisionConfig(vision_config=tower, text_config=text, **ids, **grids)
    _save(hf.LlavaOnevisionForConditionalGeneration, config, directory, weights)


def internvl(directory, weights=False):
    """InternVL, which cuts an image into as many tiles as an option allows. Transformers cannot make its weights."""
    assert not weights
    words, _ = _tokenizer({"start_token": "<img>", "end_token": "</img>", "context_token": "<IMG_CONTEXT>"})
    words.save_pretrained(directory)
    text = hf.LlamaConfig(vocab_size=len(words), architectures=["LlamaForCausalLM"], **_TEXT)
    tiles = dict(min_dynamic_patch=1, max_dynamic_patch=4, dynamic_image_size=True, use_thumbnail=True)
    # The published configuration is remote code. LLaVA's class can carry all that vLLM's processor reads of it.
    config = hf.LlavaConfig(vision_config=hf.CLIPVisionConfig(**_TILE_TOWER), text_config=text)
    config.update(tiles | dict(architectures=["InternVLChatModel"], downsample_ratio=0.5, force_image_size=64))
    config.save_pretrained(directory)


def _need_llava():
    if LINE == "0.30":
        pytest.skip("vLLM cannot load its LLaVA classes on this line")


def _tokenizer(marks):
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    words = hf.GPT2Tokenizer({piece: index for index, piece in enumerate(pieces)}, [], extra_special_tokens=marks)
    return words, {name: words.convert_tokens_to_ids(mark) for name, mark in marks.items()}


def _qwen_parts():
    size = {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
    return hf.Qwen2VLImageProcessor(size=size), hf.Qwen2VLVideoProcessor(size=size)


def _save(kind, config, directory, weights):
    if not weights:
        config.architectures = [kind.__name__]
        config.save_pretrained(directory)
        return None
    torch.manual_seed(0)
    (model := kind(config).half()).save_pretrained(directory)
    return model


def _published(name):
    """A weight's name in LLaVA's published checkpoints, which are what vLLM reads."""
    name = re.sub(r"^model\.vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)
    name = re.sub(r"^model\.language_model\.", "language_model.model.", name)
    return re.sub(r"^lm_head\.", "language_model.lm_head.", name).removeprefix("model.")
