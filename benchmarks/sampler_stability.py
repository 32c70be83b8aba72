"""How many draws change when the same position's logits come from a decode step in place of a prefill.

    simulator/run python benchmarks/sampler_stability.py

The model runs in fp16 on the CPU. No sampler can change fewer draws than the total variation between the two.
"""

import torch
import transformers

from vllm_ascend_cache.sampling.core import SamplerCore
from vllm_ascend_cache.sampling.rows import Options, Row
from vllm_ascend_cache.tools.bench import DEFAULT_MODEL
from vllm_ascend_cache.tools.bench.logits import TEXT

SEEDS = 400


def both_logits():
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float16)
    tokens = transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL)(TEXT, return_tensors="pt").input_ids
    cache = transformers.DynamicCache()
    decode = [model(token[None, None], past_key_values=cache).logits[0] for token in tokens[0]]
    return model(tokens).logits[0], torch.cat(decode)


def changed_share(prefill, decode, temperature):
    core = SamplerCore("raw_logprobs", full_sort=False, report_invalid_rows=print)
    changed = 0
    for seed in range(SEEDS):
        generator = torch.Generator().manual_seed(seed)
        rows = [Row(Options(temperature), generator, position) for position in range(len(prefill))]
        changed += (core.sample(prefill, rows).tokens != core.sample(decode, rows).tokens).sum().item()
    return changed / (SEEDS * len(prefill))


@torch.inference_mode()
def main():
    prefill, decode = both_logits()
    print(f"{len(prefill)} positions, {SEEDS} seeds")
    for temperature in (0.7, 1.0):
        a, b = ((logits.double() / temperature).softmax(1) for logits in (prefill, decode))
        floor, share = (a - b).abs().sum(1).mean().item() / 2, changed_share(prefill, decode, temperature)
        print(f"Temperature {temperature}: {share:.3%} of draws change; floor {floor:.3%}; {share / floor:.2f}x")


if __name__ == "__main__":
    main()
