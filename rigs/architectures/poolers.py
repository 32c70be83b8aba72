"""Models that give a vector for a prompt: an embedding, or a reranker's score before its sigmoid."""

import torch
import transformers as hf
from torch.nn.functional import normalize

from rigs import media
from rigs.architectures import decoders, multimodal
from rigs.architectures.parts import LAYERS, VOCAB, Sample, Tiny, byte_tokenizer, create, save, token_sample

# The farthest that a token of ModernBERT's local layers sees, to each side.
REACH = 150
SIGLIP_TOKENS = 64
_POOLING = dict(runner="pooling")
_ENCODER = dict(vocab_size=VOCAB, num_attention_heads=2, max_position_embeddings=1026, **LAYERS)


def _embedding(tiny):
    def reference(**inputs):
        return normalize(tiny.reference.model(**inputs).last_hidden_state[0, -1], dim=0)

    return Tiny(reference, tiny.options | _POOLING, tiny.sample)


def _reranker(tiny, architecture):
    """With the overrides of vllm-ascend's tutorial, the score is how much likelier one token is than another."""
    no, yes = byte_tokenizer().convert_tokens_to_ids(["n", "y"])
    overrides = dict(architectures=[architecture], classifier_from_token=["n", "y"], is_original_qwen3_reranker=True)

    def reference(**inputs):
        logits = tiny.reference(**inputs).logits[0, -1]
        return (logits[yes] - logits[no])[None]

    return Tiny(reference, tiny.options | _POOLING | dict(hf_overrides=overrides), tiny.sample)


def _qwen3(directory):
    """vLLM does not start a pooling model without a tokenizer."""
    byte_tokenizer().save_pretrained(directory)
    return decoders.qwen3(directory)._replace(options={})


def qwen3_embedding(directory):
    return _embedding(_qwen3(directory))


def qwen3_vl_embedding(directory):
    return _embedding(multimodal.qwen3_vl(directory))


def qwen3_reranker(directory):
    return _reranker(_qwen3(directory), "Qwen3ForSequenceClassification")


def qwen3_vl_reranker(directory):
    return _reranker(multimodal.qwen3_vl(directory), "Qwen3VLForSequenceClassification")


def _encoder(directory, model_class, **settings):
    byte_tokenizer().save_pretrained(directory)
    return save(create(model_class, model_class.config_class(**_ENCODER | settings)), directory)


def _first_token(model):
    return Tiny(lambda **inputs: normalize(model(**inputs).last_hidden_state[0, 0], dim=0), _POOLING)


def bert(directory):
    return _first_token(_encoder(directory, hf.BertModel))


def modernbert(directory):
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    return _first_token(_encoder(directory, hf.ModernBertModel, local_attention=2 * REACH, **ids))


def xlm_roberta_reranker(directory):
    model = _encoder(directory, hf.XLMRobertaForSequenceClassification, num_labels=1, type_vocab_size=1)
    return Tiny(lambda **inputs: model(**inputs).logits[0], _POOLING)


def siglip(directory):
    """SigLIP 2 of a fixed resolution. It embeds a text or an image, and vLLM counts an image as one token."""
    images = hf.SiglipImageProcessor(size={"height": 64, "width": 64})
    hf.SiglipProcessor(images, byte_tokenizer()).save_pretrained(directory)
    text = _ENCODER | dict(max_position_embeddings=SIGLIP_TOKENS, bos_token_id=0, eos_token_id=0)
    tower = dict(num_attention_heads=2, image_size=64, patch_size=16, **LAYERS)
    model = save(create(hf.SiglipModel, hf.SiglipConfig(text_config=text, vision_config=tower)), directory)

    def reference(input_ids, pixel_values=None):
        output = model.text_model(input_ids) if pixel_values is None else model.vision_model(pixel_values)
        return normalize(output.pooler_output[0], dim=0)

    def sample(length):
        if length > 1:
            return token_sample(length)
        image = media.image(length)
        inputs = dict(images(image, return_tensors="pt"), input_ids=torch.ones(1, length, dtype=torch.long))
        return Sample({"prompt": "", "multi_modal_data": {"image": image}}, inputs)

    return Tiny(reference, _POOLING | dict(max_model_len=SIGLIP_TOKENS), sample)
