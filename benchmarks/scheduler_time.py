"""CPU time of `schedule` and `update_from_output` for each step at 256 running requests, stock against the plugin.

    simulator/run python -m benchmarks.scheduler_time [--steps N] [--layout hybrid] [--events] [--waiting N]

The pool starts full of cached blocks, so each new block is an eviction. The two schedulers take
turns, step by step, so that a busy machine slows both alike. Statistics are on, as in a server.
With --events, it is the plugin without KV events against the plugin with them, in the router's format.
"""

import argparse
import gc
import itertools
import random
import time
from collections.abc import Callable, Iterator
from functools import partial

from vllm import envs

from rigs.scheduler import LINE, Rig
from rigs.servers import free_port

NUM_RUNNING = 256
WARM_UP_STEPS = 600
# The pool's size and the mean prompt. Long prompts fill the last pool, so that a request is refused in every step.
CASES = {"slots": [(10_000, 2000), (100_000, 2000)], "blocks": [(10_000, 5400)]}


def steps(rig: Rig, num_blocks: int, mean_prompt: int, num_waiting: int) -> Iterator[None]:
    rng = random.Random(0)
    fresh = itertools.count(100)
    for _ in range(num_blocks // 100 + 1):
        rig.serve([next(fresh)] * 12_800)
    while True:
        while len(rig.scheduler.requests) < NUM_RUNNING + num_waiting:
            system_prompt = [rng.randrange(8)] * 512
            length = rng.randint(mean_prompt // 2, 3 * mean_prompt // 2)
            rig.add(system_prompt + [next(fresh)] * (length - 512), rng.randint(128, 640))
        rig.step()
        yield


def time_the_causes_of_misses(rig: Rig) -> list[float]:
    """Returns the list that gets the seconds of each call."""
    seconds: list[float] = []

    def timed(function: Callable[..., None], *args: object) -> None:
        started = time.thread_time()
        function(*args)
        seconds.append(time.thread_time() - started)

    meter = rig.scheduler.misses
    meter.after_output = partial(timed, meter.after_output)
    rig.scheduler.admission_gate._before_admission = partial(timed, meter.before_admission)
    return seconds


def with_events() -> dict:
    options = {"event_format": "router", "event_bind": True}
    return dict(events={"endpoint": f"tcp://127.0.0.1:{free_port()}"}, options=options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--layout", choices=["dense", "hybrid"], default="dense")
    parser.add_argument("--events", action="store_true")
    parser.add_argument("--waiting", type=int, default=16, help="requests in the queue")
    arguments = parser.parse_args()
    num_steps = arguments.steps

    names = "Off, ms | On, ms" if arguments.events else "Stock, ms | Plugin, ms"
    rows = [f"| Line | Blocks | Limited by | Running | {names} | Ratio | Causes of misses |", "|---" * 8 + "|"]
    for limit, cases in CASES.items():
        for num_blocks, mean_prompt in cases:
            limits = dict(max_num_seqs=NUM_RUNNING, max_num_batched_tokens=8192, clock=time.monotonic)
            pair = ({}, with_events()) if arguments.events else ({"stock": True}, {})
            rigs = [Rig(num_blocks, layout=arguments.layout, **limits, **options) for options in pair]
            turns = zip(*(steps(rig, num_blocks, mean_prompt, arguments.waiting) for rig in rigs), strict=True)
            for _ in range(WARM_UP_STEPS):
                next(turns)
            # As the engine core does after start-up.
            envs.enable_envs_cache()
            gc.collect()
            gc.freeze()
            num_running = [0, 0]
            for rig in rigs:
                rig.scheduler_seconds = 0
            for_misses = time_the_causes_of_misses(rigs[1])
            for _ in range(num_steps):
                next(turns)
                num_running = [total + len(rig.scheduler.running) for total, rig in zip(num_running, rigs, strict=True)]
            gc.unfreeze()
            rigs[1].scheduler.shutdown()
            stock, ours = (1000 * rig.scheduler_seconds / num_steps for rig in rigs)
            running = " and ".join(f"{total / num_steps:.0f}" for total in num_running)
            rows.append(
                f"| {LINE} | {num_blocks:,} | {limit} | {running} | {stock:.2f} | {ours:.2f} | {ours / stock:.2f} |"
                f" {sum(for_misses) / rigs[1].scheduler_seconds:.1%} |"
            )
    print("\n".join(rows))


if __name__ == "__main__":
    main()
