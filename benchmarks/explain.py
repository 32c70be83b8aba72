"""How long `vllm-ascend-cache explain` takes for a log of 10,000 requests, with a real tokenizer, and what it finds.

    simulator/run python -m benchmarks.explain

Each of 1,000 conversations has ten turns. One in ten has the time in its system prompt, and as many lose old messages.
"""

import json
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from rigs.harness import REAL_MODEL

NUM_CONVERSATIONS, NUM_TURNS = 1000, 10
WORDS = [f"{start}{end}" for start in ("re", "un", "pre", "out", "sub") for end in ("do", "set", "run", "test", "file")]


def words(seed: object, count: int) -> str:
    return " ".join(random.Random(str(seed)).choices(WORDS, k=count))


def turns(number: int) -> Iterator[dict[str, object]]:
    rules, messages = words("rules", 500), []
    for turn in range(NUM_TURNS):
        messages.append({"role": "user", "content": words((number, turn), 150)})
        clock = f"The time is 10:{turn:02}:{number % 60:02}. " if number % 10 == 0 else ""
        yield {"system": clock + rules, "messages": messages[-7:] if number % 10 == 1 else list(messages)}
        messages.append({"role": "assistant", "content": words((number, turn, "answer"), 40)})


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        with (log := Path(directory, "log.jsonl")).open("w") as file:
            for bodies in zip(*map(turns, range(NUM_CONVERSATIONS)), strict=True):
                file.writelines(json.dumps(body) + "\n" for body in bodies)
        started = time.monotonic()
        subprocess.run(["vllm-ascend-cache", "explain", log, "--model", REAL_MODEL], check=True)
        print(f"\nIt took {time.monotonic() - started:.0f} s for {log.stat().st_size >> 20} MiB.")


if __name__ == "__main__":
    main()
