"""Models that generate from text with an image or a sound."""

import json

import numpy as np
import torch
import transformers as hf
from safetensors.torch import save_file
from transformers.models.qwen3_omni_moe import configuration_qwen3_omni_moe, modeling_qwen3_omni_moe

from rigs import media
from rigs.architectures.parts import DECODER, LAYERS, SIZES, Sample, Tiny, byte_tokenizer, create, letters, save

# The tokens after the image or the sound, which has about twenty.
TAIL = 4
_ONE_IMAGE = dict(limit_mm_per_prompt={"image": 1, "video": 0})
_PIXELS = dict(patch_size=16, size={"shortest_edge": 64 * 64, "longest_edge": 160 * 160})
_QWEN3_ROPE = dict(rope_type="default", rope_theta=1e6, mrope_section=[24, 20, 20], mrope_interleaved=True)
_SECTIONED_ROPE = dict(rope_type="default", rope_theta=1e6, mrope_section=[16, 24, 24])


def _sample(process, mark, modality, item, length):
    """`process` turns a text and an item into transformers' inputs."""
    end = mark + letters(TAIL, 0)
    text = letters(length - process(end, item)["input_ids"].shape[1], length) + end
    return Sample({"prompt": text, "multi_modal_data": {modality: item}}, dict(process(text, item)))


def _with_images(model, processor, mark, **options):
    def process(text, image):
        return processor(text=text, images=image, return_tensors="pt")

    # The image is not square, so that rows and columns cannot be confused.
    def sample(length):
        return _sample(process, mark, "image", media.image(length, 96, 192, 3), length)

    return Tiny(model, _ONE_IMAGE | options, sample)


def _qwen(directory, model_class, processor_class, video_class, tower, text, **options):
    marks = {f"{name}_token": f"<|{name}_pad|>" for name in ("image", "video")}
    marks |= {f"vision_{name}_token": f"<|vision_{name}|>" for name in ("start", "end")}
    tokenizer = byte_tokenizer(**marks)
    processor = processor_class(hf.Qwen2VLImageProcessor(**_PIXELS), tokenizer, video_class(**_PIXELS))
    processor.save_pretrained(directory)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    tower = dict(depth=2, num_heads=2, patch_size=16, out_hidden_size=(DECODER | text)["hidden_size"], **SIZES) | tower
    model = create(model_class, model_class.config_class(vision_config=tower, text_config=DECODER | text, **ids))
    # As initialised, a recurrent state fades within a token or two, and a wrong one would go unnoticed.
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data = torch.linspace(-8, -3, len(weight)).half().float()
    return _with_images(save(model, directory), processor, media.IMAGE, **options)


def qwen2_5_vl(directory):
    """The first layer of its encoder attends within windows of the image."""
    classes = hf.Qwen2_5_VLForConditionalGeneration, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor
    tower, text = dict(window_size=64, fullatt_block_indexes=[1]), dict(rope_parameters=dict(_SECTIONED_ROPE))
    return _qwen(
        directory, *classes, tower, text | dict(hidden_size=256, num_attention_heads=2, initializer_range=0.07)
    )


def qwen3_vl(directory):
    classes = hf.Qwen3VLForConditionalGeneration, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    text = dict(rope_parameters=dict(_QWEN3_ROPE), tie_word_embeddings=False)
    return _qwen(directory, *classes, dict(deepstack_visual_indexes=[0]), text)


def _hybrid(directory, model_class, **settings):
    rope = _QWEN3_ROPE | dict(partial_rotary_factor=0.25, mrope_section=[11, 11, 10])
    text = dict(head_dim=256, layer_types=["linear_attention", "full_attention"], rope_parameters=rope, **settings)
    text.update(linear_num_key_heads=2, linear_num_value_heads=8)
    classes = model_class, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    return _qwen(directory, *classes, {}, text, mamba_ssm_cache_dtype="float16")


def qwen3_5(directory):
    return _hybrid(directory, hf.Qwen3_5ForConditionalGeneration)


def qwen3_5_moe(directory):
    experts = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=128, shared_expert_intermediate_size=128)
    return _hybrid(directory, hf.Qwen3_5MoeForConditionalGeneration, **experts)


def paddleocr_vl(directory):
    marks = dict(image_token="<|IMAGE_PLACEHOLDER|>", vision_start_token="<|IMAGE_START|>")
    marks.update(vision_end_token="<|IMAGE_END|>", video_token="<|video_pad|>")
    tokenizer = byte_tokenizer(**marks)
    processor = hf.PaddleOCRVLProcessor(hf.PaddleOCRVLImageProcessor(**_PIXELS), tokenizer)
    processor.save_pretrained(directory)
    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(mark) for name, mark in marks.items()}
    tower = dict(num_attention_heads=2, image_size=128, patch_size=16, **LAYERS)
    text = DECODER | dict(rope_parameters=dict(_SECTIONED_ROPE), tie_word_embeddings=False)
    config = hf.PaddleOCRVLConfig(vision_config=tower, text_config=text, tie_word_embeddings=False, **ids)
    renames = {"model.visual.": "visual.", "model.projector.": "mlp_AR.", "model.language_model.": "model."}
    model = save(create(hf.PaddleOCRVLForConditionalGeneration, config), directory, renames)
    # Transformers 5.19 aligns the corners when it resizes the table of positions. Version 5.5 and vLLM do not.
    model.model.visual.vision_model.embeddings.interpolation_align_corners = False
    tiny = _with_images(model, processor, "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>")
    return tiny._replace(options=dict(limit_mm_per_prompt={"image": 1}))


def internvl(directory):
    """The `-HF` form of InternVL3.5. An image becomes two tiles and a thumbnail."""
    marks = dict(start_image_token="<img>", end_image_token="</img>", context_image_token="<IMG_CONTEXT>")
    tokenizer, size = byte_tokenizer(video_token="<video>", **marks), {"height": 64, "width": 64}
    images = hf.GotOcr2ImageProcessor(size=size, crop_to_patches=True, max_patches=2)
    processor = hf.InternVLProcessor(images, tokenizer, hf.InternVLVideoProcessor(size=size), image_seq_length=4)
    processor.save_pretrained(directory)
    tower = dict(num_attention_heads=2, image_size=64, patch_size=16, attention_bias=True, **LAYERS)
    text = dict(model_type="qwen3", architectures=["Qwen3ForCausalLM"], **DECODER)
    settings = dict(image_token_id=tokenizer.context_image_token_id, image_seq_length=4, tie_word_embeddings=False)
    config = hf.InternVLConfig(vision_config=tower | dict(layer_scale_init_value=1.0), text_config=text, **settings)
    return _with_images(
        save(create(hf.InternVLForConditionalGeneration, config), directory), processor, "<IMG_CONTEXT>"
    )


def qwen3_asr(directory):
    """Older transformers lack it, so the reference joins its two parts: Qwen3-Omni's audio encoder, and Qwen3."""
    marks = dict(audio_bos_token="<|audio_start|>", audio_token="<|audio_pad|>", audio_eos_token="<|audio_end|>")
    tokenizer, extractor = byte_tokenizer(**marks), hf.WhisperFeatureExtractor(128, return_attention_mask=True)
    tokenizer.save_pretrained(directory)
    about = extractor.to_dict() | dict(processor_class="Qwen3ASRProcessor")
    (directory / "preprocessor_config.json").write_text(json.dumps(about))

    audio = dict(d_model=128, encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=256, num_mel_bins=128)
    audio.update(output_dim=128, downsample_hidden_size=16, n_window=50, n_window_infer=800, initializer_range=0.1)
    audio.update(conv_chunksize=500, max_source_positions=1500)
    audio_config = configuration_qwen3_omni_moe.Qwen3OmniMoeAudioEncoderConfig(**audio)
    tower = create(modeling_qwen3_omni_moe.Qwen3OmniMoeAudioEncoder, audio_config)
    decoder = create(hf.Qwen3ForCausalLM, hf.Qwen3Config(rope_theta=1e6, **DECODER))
    weights = {f"thinker.audio_tower.{name}": one for name, one in tower.state_dict().items()}
    weights |= {f"thinker.{name}": one for name, one in decoder.state_dict().items()}
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    text = dict(model_type="qwen3", rope_theta=1e6, rope_scaling=_QWEN3_ROPE, tie_word_embeddings=False, **DECODER)
    thinker = dict(
        model_type="qwen3_asr", audio_config=audio, text_config=text, audio_token_id=tokenizer.audio_token_id
    )
    thinker.update(audio_start_token_id=tokenizer.audio_bos_token_id, audio_end_token_id=tokenizer.audio_eos_token_id)
    config = dict(model_type="qwen3_asr", architectures=["Qwen3ASRForConditionalGeneration"], thinker_config=thinker)
    (directory / "config.json").write_text(json.dumps(config | dict(tie_word_embeddings=False)))

    @torch.no_grad()
    def process(text, sound):
        (features,) = extractor(sound[0], sampling_rate=sound[1], padding=True, return_tensors="pt").input_features
        heard = tower(features, torch.tensor([features.shape[1]])).last_hidden_state
        text = text.replace(tokenizer.audio_token, tokenizer.audio_token * len(heard))
        return dict(input_ids=tokenizer(text, return_tensors="pt").input_ids, heard=heard)

    def reference(input_ids, heard):
        embeddings = decoder.model.embed_tokens(input_ids)
        embeddings[input_ids == tokenizer.audio_token_id] = heard
        return decoder(inputs_embeds=embeddings)

    def sample(length):
        sound = np.random.default_rng(length).normal(0, 0.1, 24000).astype(np.float32), 16000
        return _sample(process, "".join(marks.values()), "audio", sound, length)

    return Tiny(reference, dict(limit_mm_per_prompt={"audio": 1}), sample)
