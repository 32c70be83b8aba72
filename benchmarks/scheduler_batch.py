"""How long a batch that is queued at once takes under the planner, as a share of its time in the order of arrival.

    simulator/run python -m benchmarks.scheduler_batch [--model hybrid]

The times are those of benchmarks/waiting/chip.py, which is a model and not a card. No answer is streamed, so a server
takes the same steps as `LLM()`.
"""

import argparse
import itertools
import random
from collections.abc import Callable, Iterator

from benchmarks.waiting.chip import CHIPS, Chip
from benchmarks.waiting.conversations import PerfectCache, Turn
from benchmarks.waiting.server import Server
from benchmarks.waiting.users import new_record
from benchmarks.waiting.variants import variant

NUM_REQUESTS = 200
BLOCK_SIZE = 512
VARIANTS = ("plugin+order=arrival+step=0", "plugin")

_ids = itertools.count(100)


def new_blocks(num_tokens: int) -> list[int]:
    return list(itertools.islice(_ids, num_tokens // BLOCK_SIZE + 1))


def unrelated(longest_prompt: int, longest_answer: int) -> Callable[[random.Random], Iterator[Turn]]:
    def turns(rng: random.Random) -> Iterator[Turn]:
        while True:
            length = int(longest_prompt * 50 ** -rng.random())
            yield Turn(new_blocks(length), BLOCK_SIZE, length, rng.randint(longest_answer // 8, longest_answer), 0)

    return turns


def questions(rng: random.Random) -> Iterator[Turn]:
    """Ten about each document. The documents are equally long, so an order by length would mix them."""
    while True:
        document = new_blocks(15 * BLOCK_SIZE)
        for length in (rng.randint(20, 400) for _ in range(10)):
            yield Turn(document + new_blocks(length), BLOCK_SIZE, 16 * BLOCK_SIZE + length, rng.randint(16, 128), 0)


BATCHES = {
    "Prompts of up to 2K, answers of up to 512": unrelated(2048, 512),
    "Prompts of up to 32K, answers of up to 512": unrelated(32_768, 512),
    "Prompts of up to 8K, answers of up to 32": unrelated(8192, 32),
    "Questions about documents of 8K": questions,
}


def seconds_for(chip: Chip, name: str, turns: list[Turn]) -> float:
    server, cache = Server(chip, variant(name)), PerfectCache()
    for turn in turns:
        server.add(new_record(chip, cache, turn, 0.0))
    while server.is_busy:
        server.step()
    return server.now


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=CHIPS, default="dense")
    chip = CHIPS[parser.parse_args().model]
    print("| Batch | In the order of arrival, s | The planner |\n|---|---|---|")
    for title, make_turns in BATCHES.items():
        turns = list(itertools.islice(make_turns(random.Random(0)), NUM_REQUESTS))
        arrival, planned = (seconds_for(chip, name, turns) for name in VARIANTS)
        print(f"| {title} | {arrival:.0f} | {planned / arrival:.3f} |", flush=True)


if __name__ == "__main__":
    main()
