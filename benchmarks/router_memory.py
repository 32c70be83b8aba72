"""How vllm-router grows with the blocks that it has heard of, though each is removed again at once.

    make servers && simulator/run python -m benchmarks.router_memory

It runs under `serve`, before made-up replicas, and needs vllm-router on PATH.
"""

import itertools
import random
import tempfile
import time
from pathlib import Path

import msgspec
import psutil
import zmq

from benchmarks.retention import print_header, print_row
from rigs import hosts

BLOCK_SIZE, BLOCKS_EACH, PROMPTS_PER_ROW = 128, 50, 2000


def events_of(number: int) -> list[dict[str, object]]:
    blocks = {"block_hashes": list(range(number * BLOCKS_EACH, (number + 1) * BLOCKS_EACH)), "medium": "GPU"}
    tokens = random.Random(number).choices(range(150_000), k=BLOCKS_EACH * BLOCK_SIZE)
    prompt = dict(parent_block_hash=None, token_ids=tokens, block_size=BLOCK_SIZE, lora_id=None, lora_name=None)
    return [{"type": "BlockStored"} | blocks | prompt, {"type": "BlockRemoved"} | blocks]


def settled_bytes(process: psutil.Process) -> int:
    while process.cpu_percent(1) > 5:
        pass
    return process.memory_info().rss


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as name,
        hosts.serving("model", Path(name), 2, env=hosts.with_a_fake_vllm(Path(name))) as host,
        zmq.Context().socket(zmq.XPUB) as socket,
    ):
        socket.sndhwm = 0
        socket.bind(f"tcp://127.0.0.1:{host.port + 200}")
        socket.recv()
        router, numbers = psutil.Process(host.pid_of("router")), itertools.count()
        first = settled_bytes(router)
        print_header("Blocks heard of", "Its memory", "Growth for each block")
        for row in range(1, 6):
            for number in itertools.islice(numbers, PROMPTS_PER_ROW):
                batch = msgspec.msgpack.encode([time.time(), events_of(number), 0])
                socket.send_multipart([b"", number.to_bytes(8, "big"), batch])
            num_blocks, size = row * PROMPTS_PER_ROW * BLOCKS_EACH, settled_bytes(router)
            print_row(f"{num_blocks:,}", f"{size / 1e6:.0f} MB", f"{(size - first) / num_blocks:.0f} bytes")


if __name__ == "__main__":
    main()
