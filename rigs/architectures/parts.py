"""What the tiny models share."""

import random
import re
import string
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

from rigs.tiny_models import HEADS, SIZES

VOCAB = 288
# No tokenizer here gives these a special meaning.
PLAIN_TOKENS = range(20, 250)
LAYERS = dict(num_hidden_layers=2, **SIZES)
DECODER = dict(vocab_size=VOCAB, head_dim=128, pad_token_id=0, bos_token_id=0, eos_token_id=0, **LAYERS, **HEADS)
NO_TOKENIZER = dict(skip_tokenizer_init=True)


class Sample(NamedTuple):
    """One prompt, as vLLM takes it and as transformers does."""

    request: dict
    inputs: dict

    @property
    def tokens(self):
        return self.inputs["input_ids"][0].tolist()


def token_sample(length):
    tokens = random.Random(length).choices(PLAIN_TOKENS, k=length)
    return Sample({"prompt_token_ids": tokens}, {"input_ids": torch.tensor([tokens])})


class Tiny(NamedTuple):
    # Takes a sample's inputs. A generating model returns transformers' output, and a pooling model its vector.
    reference: Callable
    # What `LLM` needs for this model.
    options: dict = NO_TOKENIZER
    # Makes a sample of so many tokens.
    sample: Callable[[int], Sample] = token_sample


def letters(count, seed):
    return "".join(random.Random(seed).choices(string.ascii_letters, k=count))


def byte_tokenizer(**marks):
    """A token for each byte and for each mark."""
    pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    return hf.Qwen2Tokenizer({piece: index for index, piece in enumerate(pieces)}, [], extra_special_tokens=marks)


@torch.no_grad()
def create(model_class, config):
    """In FP32, with weights that FP16 holds exactly."""
    torch.manual_seed(0)
    config._attn_implementation = "eager"
    model = model_class(config).eval()
    for weight in model.parameters():
        # Biases start as zeros and norms as ones, and an engine that left them out would go unnoticed.
        if weight.dim() == 1:
            weight += 0.1 * torch.randn_like(weight)
        weight.copy_(weight.half())
    return model


def save(model, directory, renames=None, original_format=False):
    """`renames` maps the starts of transformers' names to those in published checkpoints."""
    model.save_pretrained(directory, save_original_format=original_format)
    if renames:
        path, start = directory / "model.safetensors", re.compile("|".join(f"^{re.escape(old)}" for old in renames))
        weights = {start.sub(lambda old: renames[old[0]], name): one.clone() for name, one in load_file(path).items()}
        save_file(weights, path, {"format": "pt"})
    return model
