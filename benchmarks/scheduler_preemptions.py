"""Preemptions and throughput under a saturated, decode-heavy queue, stock against the plugin.

    simulator/run python -m benchmarks.scheduler_preemptions [--reserve TOKENS...] [--workloads NAME...]

The scheduler is real. The time of a step is a model of Qwen3-8B on one 310P, not a measurement.
"""

import argparse
import random
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from rigs.scheduler import LINE, Rig

# 18 tokens/s at batch 1; 16 GFLOP a token at half of 70 TFLOPS; 147 kB of KV a token at 204 GB/s.
STEP_SECONDS = 0.055
TOKEN_SECONDS = 0.46e-3
CONTEXT_TOKEN_SECONDS = 0.72e-6

PROMPT_TOKENS = (128, 1024)
OUTPUT_TOKENS = (256, 1536)


class Workload(NamedTuple):
    # Whether `max_tokens` tells the scheduler where a request ends, or a stop token surprises it.
    lengths_are_known: bool
    rig: dict[str, Any]


WORKLOADS = {
    "stop-token": Workload(False, dict(num_blocks=256)),
    "max-tokens": Workload(True, dict(num_blocks=256)),
    "large-pool": Workload(False, dict(num_blocks=640)),
    "async-mtp": Workload(False, dict(num_blocks=256, async_scheduling=True, num_drafts=2)),
    "hybrid": Workload(False, dict(num_blocks=160, layout="hybrid", block_size=512)),
}


class Result(NamedTuple):
    preemptions: int
    tokens_per_second: float


def run(workload: Workload, num_requests: int, seed: int = 0, **rig_options: Any) -> Result:
    """Measures until the queue runs dry, so that the tail, when the pool is not full, does not count."""
    rig = Rig(**workload.rig, **rig_options)
    rng = random.Random(seed)
    lengths = {}
    for index in range(num_requests):
        prompt, length = [index] * rng.randint(*PROMPT_TOKENS), rng.randint(*OUTPUT_TOKENS)
        lengths[rig.add(prompt, length if workload.lengths_are_known else 32768)] = length
    seconds = 0.0
    while rig.scheduler.waiting:
        if num_tokens := rig.step().total_num_scheduled_tokens:
            context = sum(request.num_computed_tokens for request in rig.scheduler.running)
            seconds += STEP_SECONDS + num_tokens * TOKEN_SECONDS + context * CONTEXT_TOKEN_SECONDS
        if ended := [one.request_id for one in rig.scheduler.running if one.num_output_tokens >= lengths[one]]:
            rig.scheduler.finish_requests(ended, RequestStatus.FINISHED_STOPPED)
    preemptions = sum(request.num_preemptions for request in lengths)
    return Result(preemptions, sum(request.num_output_tokens for request in lengths) / seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--reserve", type=int, nargs="+", default=[None], help="tokens; default: the plugin's")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--requests", type=int, default=500)
    arguments = parser.parse_args()

    rows = ["| Line | Workload | Reserve | Preemptions, stock | Plugin | Fewer | Throughput |", "|---" * 7 + "|"]
    for name in arguments.workloads:
        stock = run(WORKLOADS[name], arguments.requests, stock=True)
        for reserve in arguments.reserve:
            ours = run(WORKLOADS[name], arguments.requests, options={"decode_reserve": reserve})
            rows.append(
                f"| {LINE} | {name} | {'default' if reserve is None else reserve} | {stock.preemptions} "
                f"| {ours.preemptions} | {1 - ours.preemptions / max(stock.preemptions, 1):.0%} "
                f"| {ours.tokens_per_second / stock.tokens_per_second:.1%} |"
            )
    print("\n".join(rows))


if __name__ == "__main__":
    main()
