"""A roofline model of one sampler call on a 310P, at batch 32 and vocabulary 151,936. It is no measurement.

    simulator/run python -m benchmarks.sampler_model

The simulator counts the launches and the device memory that they read and write.
"""

import torch
from torch_npu import simulation

from rigs.sampling import core, noise_logits, row
from vllm_ascend_cache.tools.table import table

MS_PER_LAUNCH, BYTES_PER_MS = 0.015, 204e6
BATCH, VOCAB = 32, 151_936
CASES = {
    "Greedy": dict(temperature=0),
    "Temperature alone": dict(temperature=0.7),
    "Top-k 20": dict(temperature=0.7, top_k=20),
    "Top-k 20, top-p 0.8": dict(temperature=0.7, top_k=20, top_p=0.8),
    "Top-k 256, top-p 0.8": dict(temperature=0.7, top_k=256, top_p=0.8),
    "Top-p 0.9": dict(temperature=0.7, top_p=0.9),
    "Top-k 20, top-p 0.8, presence penalty": dict(temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5),
}


def second_step(logits, options):
    sampler, fed = core(), torch.zeros(BATCH, dtype=torch.int32, device=logits.device)
    rows = [row(seed, **options)._replace(request=seed) for seed in range(BATCH)]
    sampler.sample(logits, rows, inputs=lambda: fed)
    with simulation.counting() as counts:
        sampler.sample(logits, [one._replace(position=1) for one in rows], inputs=lambda: fed)
    return counts


def main():
    logits = noise_logits(0, BATCH, VOCAB, spread=2)
    logits[:, ::10_000] += 16  # As a model's, they have a few likely tokens.
    rows = []
    for name, options in CASES.items():
        counts = second_step(logits.to("npu"), options)
        modelled = counts.launches * MS_PER_LAUNCH + counts.device_bytes / BYTES_PER_MS
        cells = [name, str(counts.launches), f"{counts.device_bytes / logits.nbytes:.1f}", f"{modelled:.2f}"]
        rows.append(dict(zip(["Options", "Launches", "Reads of the logits", "Modelled ms"], cells, strict=True)))
    print(table(rows, left=("Options",)))


if __name__ == "__main__":
    main()
