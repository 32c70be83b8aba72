"""The servers to fuzz, each with a host tier and a disk, and with too few blocks on the device for all prompts."""

import functools
import json
from contextlib import contextmanager

import psutil
import transformers as hf
from tokenizers.pre_tokenizers import ByteLevel

from rigs import harness, media, tiny_models
from rigs.fuzz.requests import PICTURE, TEXT, Target
from rigs.fuzz.run import fuzz
from rigs.lookup import HIDDEN
from rigs.tiers import EXACT, disk

TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}"
    "{% elif part['type'] == 'image' %}"
    + media.IMAGE
    + "{% elif part['type'] == 'video' %}"
    + media.VIDEO
    + "{% endif %}"
    "{% endfor %}{% endfor %}"
)
_OPTIONS = dict(max_model_len=224, max_num_batched_tokens=192, num_gpu_blocks_override=24, kv_offloading_size=0.05)
_OPTIONS.update(enable_prefix_caching=True, chat_template=TEMPLATE, allowed_media_domains="127.0.0.1")


@contextmanager
def server(kind, directory):
    """`kind` is dense, hybrid, vision or lora. Yields the server, and `fuzz` bound to it."""
    model, options = directory / "model", dict(_OPTIONS)
    if kind == "hybrid":
        tiny_models.hybrid(model)
        options |= tiny_models.HYBRID_OPTIONS | dict(num_gpu_blocks_override=48)
        # Its blocks hold 256 tokens.
        options |= dict(max_model_len=320, max_num_batched_tokens=320)
    elif kind == "vision":
        tiny_models.vision(model)
        options |= dict(enable_mm_embeds=True, limit_mm_per_prompt={"image": 3, "video": 1})
    else:
        tiny_models.dense(model)
        pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
        hf.GPT2Tokenizer({piece: index for index, piece in enumerate(pieces)}, []).save_pretrained(model)
    if kind == "lora":
        (adapter := directory / "adapter").mkdir()
        tiny_models.adapter(adapter, 0)
        options |= dict(enable_lora=True, max_lora_rank=8, lora_modules=f"adapter={adapter}")
    if harness.LINE != "0.23":
        options["enable_scale_out"] = True
    if harness.LINE == "0.35":
        options["trust_request_mm_kwargs"] = True
    options["enable_prompt_embeds"] = kind != "lora"

    config = json.loads((model / "config.json").read_text())
    target = Target(
        models=[str(model), "adapter"] if kind == "lora" else [str(model)],
        vocab=config.get("text_config", config)["vocab_size"],
        width=HIDDEN,
        text=2 * TEXT if kind == "hybrid" else TEXT,
        picture=PICTURE if kind == "vision" else None,
    )
    with harness.server(model, directory, harness.FORK | EXACT | disk(directory / "disk"), **options) as running:
        # A request that asks for too much memory must fail its test, and not the machine.
        front_end = psutil.Process(running.pid)
        front_end.rlimit(psutil.RLIMIT_AS, (front_end.memory_info().vms + (6 << 30),) * 2)
        yield running, functools.partial(fuzz, running, target)
