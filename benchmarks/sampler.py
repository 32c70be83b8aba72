"""The sampler beside the installed stock one, at batch 32 and vocabulary 151,936.

    simulator/run [--line 0.35] python benchmarks/sampler.py

The counts come from the simulator and carry over to a card. The times are this CPU's.
`vllm-ascend-cache bench sampler` times the whole grid.
"""

import timeit

import torch
from torch_npu import simulation

from vllm_ascend_cache.sampling.generators import GeneratorCache
from vllm_ascend_cache.sampling.race import VocabPartition
from vllm_ascend_cache.sampling.rows import Options, Row
from vllm_ascend_cache.tools.bench import DEFAULT_MODEL
from vllm_ascend_cache.tools.bench.logits import model_logits, resized
from vllm_ascend_cache.tools.bench.sampler import FILTERS, Samplers, quickest_ms

BATCH, VOCAB = 32, 151_936


def counts(call, logits):
    with torch.inference_mode(), simulation.counting() as counted:
        call(logits)
    return counted


def compare_calls(samplers, logits):
    print(f"{'Filters':<21}{'Sampler':<8}{'Bytes':>12}{'Syncs':>7}{'Launches at 1/32/128 rows':>27}{'CPU ms':>9}")
    for name, filters in FILTERS.items():
        calls = {batch: samplers.calls(batch, VOCAB, filters) for batch in (1, BATCH, 128)}
        times = []
        for side, label in enumerate(("ours", "stock")):
            counted = {batch: counts(pair[side], logits[:batch]) for batch, pair in calls.items()}
            launches = "/".join(str(each.launches) for each in counted.values())
            moved = counted[BATCH].bytes_to_device + counted[BATCH].bytes_to_host
            times.append(quickest_ms(calls[BATCH][side], logits[:BATCH], repeats=9))
            print(
                f"{name:<21}{label:<8}{moved:>12,}{counted[BATCH].synchronisations:>7}{launches:>27}{times[-1]:>9.1f}"
            )
        print(f"{'':<21}{'gain':<8}{times[1] / times[0]:>54.1f}x")


def compare_noise(device):
    from vllm_ascend._310p.sample.sampler import _fill_cpu_exponential_310p

    generators = {seed: torch.Generator(device=device).manual_seed(seed) for seed in range(BATCH)}
    rows = [Row(Options(), generator, 0) for generator in generators.values()]
    cache, partition, buffer = GeneratorCache(), VocabPartition.of(VOCAB), torch.empty(BATCH, VOCAB)
    ours = min(timeit.repeat(lambda: cache.exponentials(rows, partition.groups + partition.width), number=1, repeat=50))
    stock = min(timeit.repeat(lambda: _fill_cpu_exponential_310p(buffer, generators), number=1, repeat=9))
    print(f"Host time making noise: ours {1000 * ours:.2f} ms, stock {1000 * stock:.1f} ms, {stock / ours:.0f}x less")


def main():
    samplers = Samplers()
    compare_calls(samplers, resized(model_logits(DEFAULT_MODEL, 128)[:128], VOCAB).to(samplers.device))
    if samplers.line == "0.23":
        compare_noise(samplers.device)


if __name__ == "__main__":
    main()
