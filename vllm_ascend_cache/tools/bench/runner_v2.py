"""The inputs that the model runner of 0.35 gives a sampler."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import cast

import numpy as np
import torch
from vllm import SamplingParams
from vllm.v1.worker.gpu.states import RequestState
from vllm_ascend._310p.worker.v2.input_batch import Ascend310PInputBatch

from vllm_ascend_cache.adapters.v0_35.sampler import Ascend310PSampler, Sampler
from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.tools.bench.logits import Call


def calls(core: SamplerCore, requests: Sequence[SamplingParams], vocab: int, device: torch.device) -> tuple[Call, Call]:
    count = len(requests)
    lengths = np.ones(count, np.int32)
    # These have only the fields that a sampler reads.
    state_fields = SimpleNamespace(max_num_reqs=count, vocab_size=vocab, prompt_len=SimpleNamespace(np=lengths))
    batch_fields = SimpleNamespace(
        num_reqs=count,
        req_ids=list(map(str, range(count))),
        idx_mapping_np=np.arange(count),
        expanded_idx_mapping=torch.arange(count, dtype=torch.int32, device=device),
        cu_num_logits_np=np.arange(count + 1),
        seq_lens_np=lengths,
        seq_lens=torch.from_numpy(lengths).to(device),
    )
    states, batch = cast(RequestState, state_fields), cast(Ascend310PInputBatch, batch_fields)
    ours, stock = Sampler(core, states, device), Ascend310PSampler(count, device, vocab, states)
    for sampler in (ours, stock):
        for slot, params in enumerate(requests):
            sampler.add_request(slot, params)
        sampler.apply_staged_writes()
    return lambda logits: ours(logits, batch).sampled_token_ids, lambda logits: stock(logits, batch).sampled_token_ids
