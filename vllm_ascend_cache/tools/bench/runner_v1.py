"""The inputs that the model runner of 0.23 and 0.30 gives a sampler."""

from collections.abc import Sequence
from functools import cache
from typing import cast

import torch
from vllm import SamplingParams
from vllm.config import VllmConfig
from vllm.v1.sample.logits_processor import LogitsProcessors  # type: ignore[import-not-found]
from vllm.v1.sample.metadata import SamplingMetadata  # type: ignore[import-not-found]

from vllm_ascend_cache.adapters.worker.sampling import Sampling
from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.rows import Options
from vllm_ascend_cache.tools.bench.logits import Call


@cache
def _set_up() -> None:
    from vllm_ascend.ascend_config import init_ascend_config

    init_ascend_config(VllmConfig())


def calls(core: SamplerCore, requests: Sequence[SamplingParams], vocab: int, device: torch.device) -> tuple[Call, Call]:
    """Ours and stock. The seed of each request is its row."""
    _set_up()
    from vllm_ascend_cache.adapters.worker.sampler_v1 import AscendSampler310, Sampler

    def column(name: str) -> torch.Tensor:
        return torch.tensor([getattr(params, name) for params in requests], device=device)

    generators = {row: torch.Generator(device=device).manual_seed(row) for row in range(len(requests))}
    metadata = SamplingMetadata(
        temperature=column("temperature"),
        all_greedy=False,
        all_random=True,
        top_p=column("top_p") if requests[0].top_p < 1 else None,
        top_k=column("top_k").int() if 0 < requests[0].top_k < vocab else None,
        generators=generators,
        max_num_logprobs=None,
        no_penalties=True,
        prompt_token_ids=None,
        frequency_penalties=column("frequency_penalty"),
        presence_penalties=column("presence_penalty"),
        repetition_penalties=column("repetition_penalty"),
        output_token_ids=[],
        allowed_token_ids_mask=None,
        bad_words_token_ids={},
        logitsprocs=LogitsProcessors(),
    )
    samplings = [Sampling(cast(Options, params), generators[row], 0, 0) for row, params in enumerate(requests)]
    ours, stock = Sampler(core), AscendSampler310()
    return (
        lambda logits: ours(logits, metadata, samplings).sampled_token_ids,
        lambda logits: stock(logits, metadata).sampled_token_ids,
    )
