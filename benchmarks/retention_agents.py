"""The default retention policy against LRU on agents' traffic of other shapes than the recorded one.

    python -m benchmarks.retention_agents [TRACE]

The cache holds a quarter of what the active conversations need, where a user on a break is not active. The last column
counts those too. With a trace, its conversations are also dealt out to other numbers of users, with other pauses and
prompt lengths. Exits with 1 if a gain is below the target.
"""

import argparse
import heapq
import itertools
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.retention import hits, print_header, print_row
from rigs.traces import read_trace
from rigs.traffic import BREAK_LENGTH, Source, coding_agents
from vllm_ascend_cache.tools.replay.caches.dense import Prompts

MIN_GAIN = 1.1
# Users, blocks in a first prompt, the spread of a user's pauses, and the chance of a long break.
GENERATED = [(8, 20, 0.6, 0.02), (64, 20, 0.6, 0.02), (256, 8, 0.6, 0.02), (16, 80, 0.6, 0.02), (32, 20, 1.0, 0.1)]
# Users, how many times shorter the prompts are, and the chance of a long break.
REDEALT = [(8, 4, 0), (48, 4, 0), (128, 16, 0), (16, 4, 0.1), (48, 16, 0.1)]

# Each turn, with the number of requests in the trace since the turn before.
Conversation = list[tuple[int, Sequence[int]]]


def conversations(prompts: Prompts) -> list[Conversation]:
    """For a trace in which no two conversations share their first block."""
    found: dict[int, Conversation] = {}
    last_turn: dict[int, int] = {}
    for number, prompt in enumerate(filter(len, prompts)):
        found.setdefault(prompt[0], []).append((number - last_turn.get(prompt[0], number), prompt))
        last_turn[prompt[0]] = number
    return list(found.values())


def redeal(tasks: list[Conversation], num_users: int, shortening: int, break_chance: float) -> Iterator[Sequence[int]]:
    """Each user takes the next conversation when its last one ends."""
    rng = random.Random(0)
    free_at = [0.0] * num_users
    requests = []
    for conversation in tasks:
        now = free_at[0]
        for pause, prompt in conversation:
            now += (pause + rng.random()) * (BREAK_LENGTH if rng.random() < break_chance else 1)
            requests.append((now, prompt[shortening - 1 :: shortening]))
        heapq.heapreplace(free_at, now)
    # After that, users have nothing left to do.
    return (prompt for now, prompt in sorted(requests) if now <= free_at[0])


def measure(name: str, prompts: Prompts, num_users: int, break_chance: float) -> float:
    """Print a row, and return the gain that has the target."""
    mean_prompt = sum(map(len, prompts)) / len(prompts)
    share_active = (1 - break_chance) / (1 - break_chance + break_chance * BREAK_LENGTH)
    sizes = [round(share * num_users * mean_prompt / 4) for share in (share_active, 1)]
    gains = {size: hits(prompts, "default", size) / hits(prompts, "lru", size) for size in set(sizes)}
    cells = (f"{gains[size]:.2f} at {size:,}" for size in sizes)
    print_row(name, num_users, round(mean_prompt), f"{break_chance:.0%}", *cells)
    return gains[sizes[0]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path, nargs="?")
    args = parser.parse_args()
    print_header("Traffic", "Users", "Mean prompt, blocks", "Breaks", "Ratio", "Counting breaks as active")
    gains = []
    for num_users, first_prompt, spread, break_chance in GENERATED:
        prompts = list(itertools.islice(coding_agents(Source(0), num_users, first_prompt, spread, break_chance), 6000))
        gains.append(measure("Generated", prompts, num_users, break_chance))
    if args.trace:
        with args.trace.open("rb") as file:
            tasks = conversations(read_trace(file).prompts)
        for num_users, shortening, break_chance in REDEALT:
            redealt = list(redeal(tasks, num_users, shortening, break_chance))
            gains.append(measure("Recorded", redealt, num_users, break_chance))
    return int(min(gains) < MIN_GAIN)


if __name__ == "__main__":
    sys.exit(main())
