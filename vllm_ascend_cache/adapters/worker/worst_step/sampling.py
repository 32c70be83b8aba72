"""The sampler and prompt logprobs, with the dearest options."""

import torch
from vllm.config import VllmConfig

from vllm_ascend_cache.sampling import logprobs
from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.rows import Options, Row


def sample(config: VllmConfig, device: torch.device) -> SamplerCore:
    """Every row has a bias and a penalty of its own, takes a full sort, and reports logprobs."""
    speculation = config.speculative_config
    num_rows = config.scheduler_config.max_num_seqs * (1 + (speculation.num_speculative_tokens if speculation else 0))
    count = _most_logprobs(config)
    options = Options(top_p=0.99, min_p=0.01, logprobs=count, repetition_penalty=2, allowed_token_ids=[0, 1])
    rows = [Row(options._replace(logit_bias={0: 1}), None, 0, request=index) for index in range(num_rows)]
    inputs = torch.zeros(num_rows, dtype=torch.int32, device=device)
    core = SamplerCore("processed_logprobs", True, lambda count: None)
    core.sample(_logits(config, num_rows, device), rows, inputs=lambda: inputs)
    return core


def score_a_prompt(config: VllmConfig, device: torch.device) -> None:
    count = _most_logprobs(config)
    num_tokens = min(config.scheduler_config.max_num_batched_tokens, config.model_config.max_model_len)
    # The ids and values of a step's earlier chunks, and their copy when the chunks are joined.
    results = torch.empty(4, num_tokens, count + 1, dtype=torch.float32, device=device)
    # Two rounds of rows overlap as any number do.
    logits = _logits(config, min(num_tokens, logprobs.LOGITS_ROWS), device)[: 2 * logprobs.SCORED_ROWS]
    logprobs.prompt_logprobs(logits, torch.zeros(len(logits), dtype=torch.int32, device=device), count, "raw_logprobs")
    del results


def _logits(config: VllmConfig, num_rows: int, device: torch.device) -> torch.Tensor:
    """With several ranks, gathering the shards makes two more copies."""
    num_copies = 1 if config.parallel_config.tensor_parallel_size == 1 else 3
    vocab = config.model_config.get_vocab_size()
    return torch.zeros(num_copies, num_rows, vocab, dtype=torch.float16, device=device)[0]


def _most_logprobs(config: VllmConfig) -> int:
    most, vocab = config.model_config.max_logprobs, config.model_config.get_vocab_size()
    return vocab if most == -1 else min(most, vocab)
