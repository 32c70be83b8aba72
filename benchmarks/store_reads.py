"""What it would cost to leave a store's replies to the Valkey client's parser, which needs no private name.

    simulator/run python -m benchmarks.store_reads

The server runs on loopback. The two ways take turns, so that a busy machine slows both alike.
"""

import argparse
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

from benchmarks.retention import print_header, print_row
from rigs import servers
from vllm_ascend_cache.kv_offload.io.readers import NUM_READERS
from vllm_ascend_cache.storage.format import StorageKey
from vllm_ascend_cache.storage.valkey import store as valkey
from vllm_ascend_cache.storage.valkey.direct import Unexpected

# A block of Qwen3-8B: K and V of 36 layers.
LANE_BYTES, NUM_LANES = 256 << 10, 72
NUM_ROUNDS = 41
BLOCKS = [StorageKey(bytes(32), bytes(16), bytes([number])) for number in range(8)]
GIGABYTES = len(BLOCKS) * NUM_LANES * LANE_BYTES / 1e9
WAYS = {
    "Straight from the socket": nullcontext,
    "The client's parser": lambda: mock.patch.object(valkey, "receive", side_effect=Unexpected),
}


def new_slot() -> list[memoryview]:
    data = memoryview(bytearray(os.urandom(LANE_BYTES)) * NUM_LANES)
    return [data[start : start + LANE_BYTES] for start in range(0, len(data), LANE_BYTES)]


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    slots = [new_slot() for _ in BLOCKS]
    seconds: dict[str, list[float]] = {name: [] for name in WAYS}
    cpu = dict.fromkeys(WAYS, 0.0)
    with (
        tempfile.TemporaryDirectory() as directory,
        servers.Valkey(Path(directory)) as server,
        ThreadPoolExecutor(NUM_READERS) as readers,
    ):
        store = valkey.ValkeyStore(server.url, 30, 600)
        for block, slot in zip(BLOCKS, slots, strict=True):
            store.write(block, slot)
        taken = sum(server.client.memory_usage(key, samples=0) for key in server.blocks()) / 1e9
        print(f"The server takes {taken / GIGABYTES:.3f} times the payload.\n")
        for _ in range(NUM_ROUNDS):
            for name, way in WAYS.items():
                with way():
                    started, cpu_before = time.perf_counter(), time.process_time()
                    assert all(list(readers.map(store.read_into, BLOCKS, slots)))
                    seconds[name].append(time.perf_counter() - started)
                    cpu[name] += time.process_time() - cpu_before

    first = next(iter(WAYS))
    print_header("Replies", "GB/s", "Speed: median of the rounds (quartiles)", "CPU")
    for name, rounds in seconds.items():
        low, middle, high = statistics.quantiles(base / own for base, own in zip(seconds[first], rounds, strict=True))
        rate = GIGABYTES / statistics.median(rounds)
        print_row(name, f"{rate:.2f}", f"{middle:.0%} ({low:.0%} to {high:.0%})", f"{cpu[name] / cpu[first]:.0%}")


if __name__ == "__main__":
    main()
