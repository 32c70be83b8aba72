"""Four real engines with a tiny model and one disk: conversations through `serve`, and dealt out in turn.

    simulator/run python -m benchmarks.replicas [--recipe hybrid]

A device holds one of its three conversations, and a host tier all of them. Needs vllm-router on PATH.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.retention import print_header, print_row
from rigs import replicas
from rigs.harness import LINE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--recipe", choices=replicas.DEVICE_BLOCKS, default="vision")
    recipe = parser.parse_args().recipe
    with tempfile.TemporaryDirectory() as directory, replicas.fleet(recipe, Path(directory)) as fleet:
        chat, front = fleet.path, lambda _: fleet.host.url
        routes = {
            "serve: chats": (front, chat, {}),
            "serve: salted chats": (front, chat, {"cache_salt": "tenant"}),
            "serve: Messages": (front, "/v1/messages", {}),
            "Round robin": (lambda number: fleet.replicas[number % 4], chat, {}),
        }
        print_header("Line", "Route", "Follow-ups at their prefix", "Tokens hit: device", "Host", "Disk")
        for seed, (name, (url_of, fleet.path, fleet.fields)) in enumerate(routes.items()):
            turns = fleet.converse(replicas.first_turns(seed, 12), url_of, num_turns=3)
            host, disk = (sum(turn.restored[tier] for turn in turns) for tier in ("host", "disk"))
            device, total = sum(turn.num_cached for turn in turns) - host - disk, sum(one.num_tokens for one in turns)
            found = f"{sum(turn.found_its_prefix for turn in turns)} of {len(turns)}"
            print_row(LINE, name, found, *(f"{count / total:.0%}" for count in (device, host, disk)))


if __name__ == "__main__":
    main()
