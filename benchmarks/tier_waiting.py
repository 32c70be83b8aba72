"""CPU time of the scheduler for a step in which 200 requests wait for one document of 100K tokens on a slow disk.

    simulator/run python -m benchmarks.tier_waiting

The scheduler, the connector and the tiers are real; the worker, the disk and the clock are simulated. For scale, it
also times a step in which the same requests decode.
"""

import argparse
import random
import statistics

from rigs.scheduler import LINE
from rigs.simulation.engine import SimulatedEngine
from rigs.simulation.runtime import SimulatedRuntime
from rigs.simulation.storage import SimulatedStorage
from vllm_ascend_cache.kv_offload.tier_specs import DISK, TierSpec

NUM_REQUESTS, NUM_TOKENS, BLOCK_SIZE = 200, 100_000, 128


def timed_step(engine: SimulatedEngine) -> float:
    engine.scheduler_seconds = 0
    engine.step()
    return 1000 * engine.scheduler_seconds


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    runtime, rng = SimulatedRuntime(), random.Random(0)
    disk, document = SimulatedStorage(runtime, rng, seconds_per_call=0.005), rng.choices(range(1000), k=NUM_TOKENS)
    options = dict(block_size=BLOCK_SIZE, checks_kv=False, max_num_batched_tokens=8192, options={"tier_timeout": 5})
    first, engine = (SimulatedEngine(runtime, 2000, 2000, [TierSpec(DISK, disk)], lag=0.95, **options) for _ in "12")
    first.serve(document)
    runtime.sleep(60)

    requests = [engine.add([*document, *[index] * 20], max_tokens=60) for index in range(NUM_REQUESTS)]
    waiting = []
    while not engine.scheduler.finished_recving_kv_req_ids:
        waiting.append(timed_step(engine))
    while not all(request.num_output_tokens for request in requests):
        engine.step()
    decoding = statistics.median(timed_step(engine) for _ in range(20))
    assert min(engine.cached_tokens.values()) == NUM_TOKENS // BLOCK_SIZE * BLOCK_SIZE
    runtime.stop()

    median, mean = statistics.median(waiting), statistics.mean(waiting)
    print("| Line | Steps | Median, ms | Mean, ms | Longest, ms | Decoding, ms | Mean over decoding |")
    print("|---" * 7 + "|")
    cells = (median, mean, max(waiting), decoding, mean / decoding)
    print(f"| {LINE} | {len(waiting)} | {' | '.join(f'{cell:.2f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
