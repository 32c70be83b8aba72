"""Ordinary requests: whatever stock's front end sends to its engine, ours sends too. None of this needs an engine."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from rigs import harness, media_models, tiny_models
from rigs.front_ends import FrontEnd, Sent
from rigs.media import IMAGE, VIDEO, image, pixels, sound, video
from rigs.media_models import CLIP, SOUND, clips

pytestmark = pytest.mark.full

# How each model's prompt marks an item.
MARKS = {
    "dense": {},
    "moe": {},
    "embedding": {},
    "vision": {"image": IMAGE, "video": VIDEO},
    "hybrid": {"image": IMAGE, "video": VIDEO},
    "qwen2_5_vl": {"image": IMAGE, "video": VIDEO},
    "omni": {"image": "<|vision_bos|><|IMAGE|><|vision_eos|>", "video": CLIP, "audio": SOUND},
    "llava": {"image": "<image>"},
    "onevision": {"image": "<image>", "video": "<video>"},
    "internvl": {"image": "<image>"},
}
OPTIONS = {name: dict(skip_tokenizer_init=True, enable_prompt_embeds=True) for name in ("dense", "moe")}
OPTIONS["embedding"] = dict(skip_tokenizer_init=True, runner="pooling", convert="embed")
OPTIONS["hybrid"] = dict(mamba_ssm_cache_dtype="float16")

SAMPLING = [
    dict(temperature=0, max_tokens=None),
    dict(temperature=1.5, top_p=0.9, top_k=20, min_p=0.05, seed=2**63 - 1),
    dict(seed=-1, n=3),
    dict(presence_penalty=2, frequency_penalty=-2, repetition_penalty=1.1),
    dict(logit_bias={5: 100, 6: -100}, allowed_token_ids=[5, 6, 7]),
    dict(min_tokens=4, stop_token_ids=[0, 9], ignore_eos=True),
    dict(logprobs=5, prompt_logprobs=0),
    dict(extra_args={"mine": [1, "a", {"b": None}]}),
]
PICTURES = {
    "square": lambda: [image(0)],
    "wide and tall": lambda: [image(1, 75, 190, 3), image(2, 300, 40, 3)],
    "tiny": lambda: [image(3, 8, 8, 3)],
    "grey": lambda: [image(4, 64, 64)],
    "transparent": lambda: [image(5, 64, 64, 4)],
    "palette": lambda: [image(6).convert("P")],
    "array": lambda: [pixels(7)],
    "tensor": lambda: [torch.from_numpy(pixels(8)).permute(2, 0, 1)],
}
PIXELS = {"min_pixels": 32 * 32, "max_pixels": 64 * 96}
SIZE = {"size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 96}}
FOR_ANY_IMAGE = [PIXELS, {"resample": 2}, {"do_normalize": False}, {"max_dynamic_patch": 2}, {"unknown": 1}]
FOR_A_GRID = [SIZE, {"images_kwargs": SIZE}, {"images_kwargs": PIXELS}]
FOR_A_VIDEO_WITH_A_GRID = [{"fps": 1}, {"fps": 0.5}, {"fps": [2.0]}, {"num_frames": 2, "fps": None}, PIXELS, SIZE]
FOR_A_VIDEO_WITH_A_GRID += [{"do_sample_frames": False}, {"videos_kwargs": {"fps": 2.0}}]


def prompts_with_media(name):
    marks = MARKS[name]
    has_grids = "<|vision" in marks["image"]

    def prompt(options=None, **items):
        text = "".join(marks[modality] * len(each) for modality, each in items.items())
        return {"prompt": f"See {text}?", "multi_modal_data": items, "mm_processor_kwargs": options or {}}

    def film(seed):
        return video(seed) if name in ("vision", "hybrid", "qwen2_5_vl") else video(seed)[0]

    yield "text", {"prompt": "Hello, 世界"}
    for kind, pictures in PICTURES.items():
        # vLLM's own processor for InternVL takes nothing but PIL's images.
        if name != "internvl" or kind not in ("array", "tensor"):
            yield kind, prompt(image=pictures())
    yield "an id", prompt(image=[image(0)]) | {"multi_modal_uuids": {"image": ["photo"]}, "cache_salt": "a"}
    for options in FOR_ANY_IMAGE + FOR_A_GRID * has_grids:
        yield f"images with {options}", prompt(options, image=PICTURES["wide and tall"]())
    if "video" in marks:
        yield "two videos", prompt(video=[film(0), film(1)])
        yield "an image and a video", prompt(image=[image(0)], video=[film(0)])
        for options in [{"resample": 2}, *FOR_A_VIDEO_WITH_A_GRID * has_grids]:
            yield f"a video with {options}", prompt(options, video=[film(0)])
    if "audio" in marks:
        yield "two sounds", prompt(audio=[sound(0, 1), sound(1, 3)])
        yield "every kind", prompt(PIXELS, image=[image(0)], video=[film(0)], audio=[sound(0)])
        yield "two clips", clips((0, 1), (1, 3))
        yield "a clip with its rate", clips((0, 2), fps=1.0)
        yield "two clips with their rates", clips((0, 1), (1, 3), second_per_grid_ts=[1.0, 2.0])


def requests(name):
    from vllm import PoolingParams, SamplingParams

    tokens = {"prompt_token_ids": [1, 2, 3]}
    if name == "embedding":
        yield "tokens", tokens, PoolingParams(task="embed")
        yield "the longest input", {"prompt_token_ids": [5] * 1024}, PoolingParams(task="embed", use_activation=False)
        return
    yield from ((str(options), tokens, SamplingParams(**options)) for options in SAMPLING)
    yield "the longest prompt", {"prompt_token_ids": [5] * 1023}, None
    if MARKS[name]:
        yield from ((label, prompt, None) for label, prompt in prompts_with_media(name))
        yield "an image with logprobs", dict(prompts_with_media(name))["square"], SamplingParams(prompt_logprobs=1)
    else:
        yield "embeddings", {"prompt_embeds": torch.ones(3, tiny_models.HIDDEN, dtype=torch.float16)}, None


def _outcomes(name, model, is_enabled):
    os.environ["VLLM_ASCEND_CACHE_ENABLE"] = str(int(is_enabled))
    front_end, outcomes = FrontEnd(model, **OPTIONS.get(name, {})), {}
    for label, prompt, params in requests(name):
        try:
            outcomes[label] = front_end.cold(prompt, params)
        except Exception as error:
            outcomes[label] = f"{error!r:.300}"
    return outcomes


@pytest.fixture(scope="module")
def processes():
    """Stock's, and ours. Patches last as long as their process."""
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context) as stock, ProcessPoolExecutor(1, context) as ours:
        yield stock, ours


@pytest.mark.parametrize("name", MARKS)
def test_what_stock_takes_reaches_the_engine_unchanged(name, processes, tmp_path):
    if hasattr(media_models, name):
        getattr(media_models, name)(tmp_path, weights=False)
    elif name == "hybrid":
        # Each new option has transformers copy the tokenizer, which takes seconds with a whole one.
        tiny_models.hybrid(tmp_path, num_tokens=2048)
    else:
        getattr(tiny_models, "dense" if name == "embedding" else name)(tmp_path)
    stock, ours = (
        process.submit(_outcomes, name, tmp_path, is_enabled).result(harness.TIMEOUT)
        for process, is_enabled in zip(processes, (False, True), strict=True)
    )
    taken = {label: sent for label, sent in stock.items() if isinstance(sent, Sent)}
    print(len(taken), "taken. Stock refuses:", {label: stock[label] for label in stock.keys() - taken.keys()})
    assert len(taken) >= 0.8 * len(stock)
    assert {label: ours[label] for label in taken if not isinstance(ours[label], Sent)} == {}
    assert [label for label, sent in taken.items() if not ours[label].same_input_as(sent)] == []
