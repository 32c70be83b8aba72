"""How long users wait, with vLLM's real scheduler and the real host tier under a model of a 310P's clock.

    simulator/run python -m benchmarks.latency TRACE --users 4 8 --variants stock plugin host+pool=1.7

The times are a model's (benchmarks/waiting/chip.py), and not a card's. The plugin is told nothing of that model.

A variant is `limit` (a perfect cache and an idle chip), `stock`, `plugin`, or `host[=GiB]` (with a host tier).
Options follow it, each after a `+`:
  pool=FACTOR                     that many times the KV memory
  threshold=TOKENS, batch=TOKENS  vLLM's --long-prefill-token-threshold and --max-num-batched-tokens
  unit=TOKENS                     vLLM's --prefix-match-unit, for the hybrid model from 0.30 on
  order=arrival, step=SECONDS     the planner's VLLM_ASCEND_CACHE_PREFILL_ORDER and VLLM_ASCEND_CACHE_MAX_STEP_SECONDS

The columns, with times in seconds:
  ttft, p50, p90, p99    the time to the first token: its mean and its percentiles
  gap                    the time between two tokens
  completion, tokens     the mean time to a request's end, and the mean of the tokens that were computed for it
  prompt %               first tokens that came within 3 s plus twice the limit's time
  smooth %               answers with no gap of over 1 s
  long                   ttft over the limit's, for prompts that take 20 s or more even there
  no room ... new        ttft by cause. The last four compute tokens: those that a perfect cache would have had in full
                         blocks and in a partial one, those of the last answer, and new ones
"""

import argparse
import gc
import json
import os
from pathlib import Path

# vLLM logs to the standard output by default, which would spoil --json.
os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
os.environ.setdefault("VLLM_LOGGING_STREAM", "ext://sys.stderr")

from benchmarks.waiting import plot, users
from benchmarks.waiting.chip import CHIPS
from benchmarks.waiting.conversations import Conversation, read_conversations
from benchmarks.waiting.figures import PERCENT_ON_TIME, figures_of, users_carried
from benchmarks.waiting.server import Server
from benchmarks.waiting.variants import Variant, variant
from rigs.scheduler import LINE


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--model", choices=CHIPS, default="dense")
    parser.add_argument("--users", type=int, nargs="+", default=[4])
    usual = [variant(name) for name in ("limit", "stock", "plugin", "host")]
    parser.add_argument("--variants", type=variant, nargs="+", default=usual)
    parser.add_argument("--requests", type=int, default=300, help="how many are measured, for each seed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each picks other conversations")
    parser.add_argument("--every-step", action="store_true", help="also schedule the steps that only decode; slow")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="also draw the variants against the users")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


def measure(
    arguments: argparse.Namespace, samples: list[list[Conversation]], num_users: int, chosen: Variant
) -> dict[str, float]:
    chip, records = CHIPS[arguments.model], []
    for conversations in samples:
        if chosen.engine == "limit":
            records += users.serve_at_the_limit(chip, conversations, arguments.requests)
        else:
            server = Server(chip, chosen, skips_steps=not arguments.every_step)
            records += users.serve(server, chip, conversations, num_users, arguments.requests)
    return figures_of(records)


def print_row(num_users: int, name: str, figures: dict[str, float], is_first: bool) -> None:
    if is_first:
        print(f"| users | variant | {' | '.join(figures)} |\n{'|---' * (2 + len(figures))}|")
    cells = [f"{value:.{(value < 100) + (value < 10)}f}" for value in figures.values()]
    print(f"| {num_users} | {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    arguments = parse_arguments()
    longest_prompt = CHIPS[arguments.model].longest_prompt
    samples = [read_conversations(arguments.trace, longest_prompt, seed) for seed in arguments.seeds]
    # The collector would otherwise spend most of the run on the trace and the prompts.
    gc.freeze()
    gc.set_threshold(100_000)

    rows, on_time = [], {chosen.name: {} for chosen in arguments.variants}
    for num_users in arguments.users:
        for chosen in arguments.variants:
            figures = measure(arguments, samples, num_users, chosen)
            if not arguments.json:
                print_row(num_users, chosen.name, figures, is_first=not rows)
            rows.append({"line": LINE, "users": num_users, "variant": chosen.name, **figures})
            on_time[chosen.name][num_users] = figures["prompt %"]

    if arguments.plot:
        plot.save(rows, arguments.plot)
    carried = {name: users_carried(percents) for name, percents in on_time.items()}
    if arguments.json:
        print(json.dumps({"rows": rows, "users_carried": carried}, indent=1))
    else:
        print(f"\nUsers with {PERCENT_ON_TIME}% on time:", ", ".join(f"{name} {n}" for name, n in carried.items()))


if __name__ == "__main__":
    main()
