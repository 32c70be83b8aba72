"""A request's `mm_processor_kwargs` can have the API server enlarge an image until it runs out of memory.

Lines: all.
"""

import math
from collections.abc import Mapping

from vllm.config import ModelConfig
from vllm.renderers.base import BaseRenderer

from vllm_ascend_cache.upstream import patches
from vllm_ascend_cache.upstream_fixes.requests.refusal import Refusal

# Four times what Qwen3-VL packs into a token.
_MOST_PIXELS_A_TOKEN = 64 * 64


def install(_: object) -> None:
    for name in ("_process_tokens", "_process_tokens_async"):
        patches.around(BaseRenderer, name, _checking)


def _checking(
    process: patches.Function, renderer: BaseRenderer, prompt: Mapping[str, object], **kwargs: object
) -> object:
    if prompt.get("multi_modal_data"):
        _check(prompt.get("mm_processor_kwargs"), renderer.model_config)
    return process(renderer, prompt, **kwargs)


def _check(options: object, model: ModelConfig) -> None:
    pixels = model.max_model_len * _MOST_PIXELS_A_TOKEN
    limits = dict.fromkeys(("min_pixels", "shortest_edge"), pixels)
    limits |= dict.fromkeys(("height", "width"), math.isqrt(pixels))
    limits |= {"patch_size": 128, "merge_size": 16, "temporal_patch_size": 16}
    pending = [options]
    while pending:
        for name, value in level.items() if isinstance(level := pending.pop(), Mapping) else ():
            if isinstance(value, int | float) and value > limits.get(name, math.inf):
                raise Refusal.of("mm_processor_kwargs", f"must not set {name} above {limits[name]}; got {value}")
            pending.append(value)
