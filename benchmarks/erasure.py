"""What an erasure adds to the scheduler's steps, with a full host tier.

    simulator/run python -m benchmarks.erasure [--blocks N]

It runs the real scheduler and connector with no model, and counts the CPU time of the scheduler's thread.
"""

import argparse
import gc
import logging
import random

from benchmarks.retention import print_header, print_row
from rigs.simulation.engine import SimulatedEngine
from rigs.simulation.runtime import SimulatedRuntime
from rigs.simulation.storage import SimulatedStorage
from vllm_ascend_cache.kv_offload.layout import key_of
from vllm_ascend_cache.kv_offload.scheduler.host import HOST, HostTier
from vllm_ascend_cache.kv_offload.tier_specs import DISK, TierSpec
from vllm_ascend_cache.storage.tags import Tag, tenant_of

BLOCKS_PER_PROMPT = 50
TENANTS = [tenant_of(str(number)) for number in range(100)]


def fill(host: HostTier, rng: random.Random) -> None:
    for _ in range(host.num_slots // BLOCKS_PER_PROMPT):
        tag = Tag(rng.choice(TENANTS))
        blocks = [host.add(key_of(rng.randbytes(32), 0), HOST) for _ in range(BLOCKS_PER_PROMPT)]
        host.use(blocks)
        for block in blocks:
            block.tag = tag
            host.filled(block, True)
        host.unpin(blocks)
        host.release(blocks, 0, 0)


def measure(name: str, num_blocks: int, tenants: list[bytes] | None) -> None:
    runtime, rng = SimulatedRuntime(), random.Random(0)
    disk = SimulatedStorage(runtime, rng)
    engine = SimulatedEngine(runtime, 100, num_blocks, [TierSpec(DISK, disk)])
    fill(engine.tiers.host, rng)
    engine.serve(range(100))
    # A full collection would fall on any step, with or without an erasure.
    gc.collect()
    before, seconds = len(engine.tiers.host), []
    disk.announce(tenants or (), () if tenants else [engine.tiers.scope.namespace])
    runtime.sleep(1)
    while engine.is_busy:
        engine.scheduler_seconds = 0
        engine.step(seconds=0)
        seconds.append(engine.scheduler_seconds)
    print_row(name, f"{before - len(engine.tiers.host):,}", f"{len(seconds):,}", f"{1000 * max(seconds):.0f} ms")
    runtime.stop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=1_000_000)
    num_blocks = parser.parse_args().blocks
    logging.disable(logging.WARNING)
    print_header("Erased", "Blocks dropped", "Steps", "Longest step")
    measure("One tenant of 100", num_blocks, TENANTS[:1])
    measure("Every tenant", num_blocks, TENANTS)
    measure("The model", num_blocks, None)


if __name__ == "__main__":
    main()
