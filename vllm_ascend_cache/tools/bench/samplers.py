"""Our sampler and the installed stock one, set up to be called without an engine."""

import torch

from vllm_ascend_cache import settings
from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.rows import Options, Row
from vllm_ascend_cache.tools import diagnosis
from vllm_ascend_cache.tools.bench.logits import Call
from vllm_ascend_cache.upstream import compat, versions


class Samplers:
    """Without a supported vllm-ascend for the 310P there is only our core, on a GPU or else the CPU."""

    def __init__(self) -> None:
        self.line = versions.release_line() if versions.is_310p() else None
        if self.line:
            self.device, self.device_name = diagnosis.first_npu()
        elif torch.cuda.is_available():
            self.device, self.device_name = torch.device("cuda:0"), f"GPU, {torch.cuda.get_device_name(0)}"
        else:
            self.device, self.device_name = torch.device("cpu"), "CPU"

    def calls(self, batch: int, vocab: int, filters: Options) -> tuple[Call, Call | None]:
        """Ours, and stock."""
        core = SamplerCore("raw_logprobs", settings.current().full_sort, lambda count: None)
        if self.line:
            from vllm import SamplingParams

            if compat.is_before("0.35"):
                from vllm_ascend_cache.tools.bench.runner_v1 import calls
            else:
                from vllm_ascend_cache.tools.bench.runner_v2 import calls

            given = {name: getattr(filters, name) for name in ("temperature", "top_k", "top_p")}
            return calls(core, [SamplingParams(seed=seed, **given) for seed in range(batch)], vocab, self.device)

        rows = [Row(filters, torch.Generator().manual_seed(seed), 0) for seed in range(batch)]
        return lambda logits: core.sample(logits, rows).tokens, None
