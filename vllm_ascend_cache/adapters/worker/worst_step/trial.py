"""Runs each part, and adds them up."""

from contextlib import closing
from functools import partial

import torch
from vllm.config import CUDAGraphMode, VllmConfig

from vllm_ascend_cache.adapters.worker.worst_step import sampling
from vllm_ascend_cache.adapters.worker.worst_step.attention import Attention
from vllm_ascend_cache.adapters.worker.worst_step.meter import measure
from vllm_ascend_cache.scheduling.kv_budget import Step


def run(config: VllmConfig, device: torch.device, profiled: int) -> Step:
    """`profiled` is the peak of stock's profile: the encoder and the largest batch, without attention."""
    attention = Attention(config, device)
    with closing(attention):
        decode = measure(attention.decode)
        uses = [decode, *map(measure, attention.prefills())]
    step = Step(
        forward=profiled + max(use.peak for use in uses),
        kept=sum(use.kept for use in uses),
        graphs=_graphs(config, profiled, decode.peak),
    )
    if config.model_config.runner_type == "pooling":
        return step
    sample, score = (measure(partial(part, config, device)) for part in (sampling.sample, sampling.score_a_prompt))
    return step._replace(sampler=sample.peak, prompt_logprobs=score.peak, kept=step.kept + sample.kept + score.kept)


def _graphs(config: VllmConfig, profiled: int, attention: int) -> int:
    """The graphs share a pool that holds the step of the largest. A trial capture would use up a card's few events."""
    compilation = config.compilation_config
    if compilation.cudagraph_mode == CUDAGraphMode.NONE or not compilation.cudagraph_capture_sizes:
        return 0
    share = max(compilation.cudagraph_capture_sizes) / config.scheduler_config.max_num_batched_tokens
    return attention + int(profiled * min(1, share))
