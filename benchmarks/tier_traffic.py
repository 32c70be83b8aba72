"""What the tiers hit and write for conversations that overflow the device, and the scheduler's time for it.

    simulator/run python -m benchmarks.tier_traffic

The scheduler, the connector and the tiers are real; the worker, the disk and the clock are simulated.
"""

import argparse
import itertools
import logging
import random

from rigs.scheduler import LINE
from rigs.simulation.engine import BLOCK, SimulatedEngine
from rigs.simulation.runtime import SimulatedRuntime
from rigs.simulation.storage import SimulatedStorage
from vllm_ascend_cache.kv_offload.tier_specs import DISK, TierSpec

NUM_USERS, NUM_TURNS, NUM_AT_ONCE = 32, 5, 8


def converse(engine: SimulatedEngine) -> int:
    """Returns the number of prompt tokens."""
    rng, num_tokens = random.Random(0), 0
    histories = [[1] * 4 * BLOCK for _ in range(NUM_USERS)]
    for _, first in itertools.product(range(NUM_TURNS), range(0, NUM_USERS, NUM_AT_ONCE)):
        requests = {}
        for user in range(first, first + NUM_AT_ONCE):
            prompt = histories[user] + rng.choices(range(100, 999), k=rng.randint(BLOCK, 4 * BLOCK))
            requests[user] = engine.add(prompt, rng.randint(BLOCK, 3 * BLOCK))
            num_tokens += len(prompt)
        engine.drain()
        engine.runtime.sleep(1)
        for user, request in requests.items():
            histories[user] = list(request.all_token_ids)
    return num_tokens


def measure(layout: str, num_drafts: int, async_scheduling: bool) -> str:
    runtime = SimulatedRuntime()
    disk, num_blocks = SimulatedStorage(runtime, random.Random(0)), 300 if layout == "dense" else 450
    options = dict(layout=layout, num_drafts=num_drafts, async_scheduling=async_scheduling, checks_kv=False)
    try:
        engine = SimulatedEngine(
            runtime, num_blocks, 500, [TierSpec(DISK, disk)], max_num_batched_tokens=128, **options
        )
        num_tokens = converse(engine)
    finally:
        runtime.stop()
    hits = f"{sum(engine.cached_tokens.values()) / num_tokens:.1%}"
    cells = (LINE, layout, num_drafts, async_scheduling, hits, len(disk.entries), f"{engine.scheduler_seconds:.2f}")
    return f"| {' | '.join(map(str, cells))} |"


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    logging.disable(logging.WARNING)
    rows = [measure(*case) for case in itertools.product(("dense", "hybrid"), (0, 2), (False, True))]
    print(
        "| Line | Layout | Drafts | Async | Hit | Entries written | Scheduler, s |", "|---" * 7 + "|", *rows, sep="\n"
    )


if __name__ == "__main__":
    main()
