"""`vllm-ascend-cache replay`: how much cache does this traffic need?"""

import argparse
import importlib.util
import itertools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from tqdm import tqdm

from vllm_ascend_cache.cli.replay.model import ASSUMED_TFLOPS, ModelCost, ModelError, model_cost
from vllm_ascend_cache.cli.replay.report import PLOT_SUFFIXES, Result, as_table, plot
from vllm_ascend_cache.trace.hybrid import replay_hybrid
from vllm_ascend_cache.trace.reader import MAX_TEXT_LENGTH, Trace, TraceError, read_trace
from vllm_ascend_cache.trace.replay import replay

MAX_SIZES = 64
_NUM_DEFAULT_SIZES = 6
_GIB = 1 << 30


class _Refusal(Exception):
    """The command cannot go on, for a reason that the user can mend."""


def run(args: argparse.Namespace) -> int:
    try:
        _check(args)
        cost = _read_model(args.model) if args.model is not None else None
        trace = _read_trace(args.trace, args.block_size)
        results = _measure(args, trace, cost)
        if args.json:
            print(msgspec.json.format(msgspec.json.encode(results)).decode())
        else:
            print(*_summary(args, trace, cost), "", as_table(results), sep="\n")
        if args.plot:
            _save_plot(args, results)
    except _Refusal as refusal:
        print(f"vllm-ascend-cache replay: error: {_printable(str(refusal))}", file=sys.stderr)
        return 2
    return 0


def _check(args: argparse.Namespace) -> None:
    """Refuse now what would otherwise fail after a long replay."""
    if args.gib and args.model is None:
        raise _Refusal("--gib needs --model, which says how many bytes a token takes")
    if len(args.blocks or args.gib or ()) > MAX_SIZES:
        raise _Refusal(f"give at most {MAX_SIZES} sizes")
    if args.plot:
        if args.plot.suffix.lower() not in PLOT_SUFFIXES:
            raise _Refusal(f"--plot {args.plot}: the name must end in one of {', '.join(PLOT_SUFFIXES)}")
        if not os.path.isdir(args.plot.parent):
            raise _Refusal(f"--plot {args.plot}: there is no directory {args.plot.parent}")
        if importlib.util.find_spec("matplotlib") is None:
            raise _Refusal("--plot needs matplotlib: pip install 'vllm-ascend-cache[plot]'")


def _read_model(model: str) -> ModelCost:
    try:
        return model_cost(model)
    except ModelError as error:
        raise _Refusal(f"--model {model}: {error}") from None


def _read_trace(path: str, block_size: int | None) -> Trace:
    try:
        with open(0 if path == "-" else path, "rb", closefd=path != "-") as file:
            if file.isatty():
                raise TraceError("it is a terminal; pipe a trace in, or name a file")
            if os.fstat(file.fileno()).st_size > MAX_TEXT_LENGTH:
                raise TraceError(f"it is over the limit of {MAX_TEXT_LENGTH // _GIB} GiB; replay a part of the trace")
            return read_trace(file, block_size)
    except (TraceError, OSError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise _Refusal(f"{'standard input' if path == '-' else path}: {cause}") from None


def _sizes(args: argparse.Namespace, trace: Trace, cost: ModelCost | None) -> list[int]:
    if args.blocks:
        return args.blocks
    if args.gib and cost:
        block_bytes = cost.bytes_per_token * trace.block_size
        if min(args.gib) * _GIB < block_bytes:
            raise _Refusal(f"--gib {min(args.gib):g} holds no block: one takes {block_bytes / _GIB:.3g} GiB")
        return [int(gib * _GIB // block_bytes) for gib in args.gib]
    num_distinct = len(set(itertools.chain.from_iterable(trace.prompts)))
    if cost and cost.hybrid:
        # Each request can leave a state at its end, and one where it parts from another.
        state_tokens = cost.hybrid.num_state_blocks * cost.hybrid.block_size
        num_distinct += 2 * (len(trace.prompts) + 1) * state_tokens // trace.block_size
    top = math.ceil(math.log2(max(1, num_distinct)))
    return [1 << max(0, top - 2 * step) for step in reversed(range(_NUM_DEFAULT_SIZES))]


def _measure(args: argparse.Namespace, trace: Trace, cost: ModelCost | None) -> list[Result]:
    sizes = sorted(set(_sizes(args, trace, cost)))
    policies = list(dict.fromkeys(args.policy or ("default", "lru")))
    speed = args.prefill_speed or (cost and cost.prefill_tokens_per_second)
    results = []
    # `disable=None` draws the bar on a terminal only.
    with tqdm(total=len(sizes) * len(policies) * len(trace.prompts), unit="req", leave=False, disable=None) as bar:
        for size, policy in itertools.product(sizes, policies):
            bar.set_description(f"{policy}, {size:,} blocks")
            hit_tokens = 0
            for num_tokens in _hits(args, trace, cost, policy, size):
                hit_tokens += num_tokens
                bar.update()
            results.append(
                Result(
                    policy=policy,
                    blocks=size,
                    token_hit_rate=hit_tokens / max(1, trace.num_input_tokens),
                    block_size=trace.block_size,
                    hit_tokens=hit_tokens,
                    input_tokens=trace.num_input_tokens,
                    gib=size * trace.block_size * cost.bytes_per_token / _GIB if cost else None,
                    prefill_seconds_saved=hit_tokens / speed if speed else None,
                )
            )
    return results


def _hits(args: argparse.Namespace, trace: Trace, cost: ModelCost | None, policy: str, size: int) -> Iterator[int]:
    """The tokens that each request hits."""
    if cost and cost.hybrid:
        capacity = size * trace.block_size // cost.hybrid.block_size
        return replay_hybrid(trace, cost.hybrid, policy, capacity, args.max_num_batched_tokens)
    return (num_blocks * trace.block_size for num_blocks in replay(trace.prompts, policy, size))


def _summary(args: argparse.Namespace, trace: Trace, cost: ModelCost | None) -> list[str]:
    lines = [f"{len(trace.prompts):,} requests, {trace.num_input_tokens:,} input tokens, {trace.block_size} a block."]
    if cost:
        lines.append(f"A cached token takes {cost.bytes_per_token / 1024:,g} KiB.")
        if cost.hybrid:
            block_size, num_state_blocks = cost.hybrid
            lines.append(
                f"Hybrid model: a hit ends at a state, which takes {num_state_blocks} blocks of {block_size:,} tokens."
            )
        if not args.prefill_speed:
            lines.append(
                f"Prefill is estimated at {cost.prefill_tokens_per_second:,.0f} tokens/s ({ASSUMED_TFLOPS} TFLOPS)."
                " Give your own figure with --prefill-speed."
            )
    return lines


def _save_plot(args: argparse.Namespace, results: list[Result]) -> None:
    try:
        plot(results, "standard input" if args.trace == "-" else _printable(Path(args.trace).name), args.plot)
    except OSError as error:
        raise _Refusal(f"--plot {args.plot}: {error.strerror}") from None


def _printable(text: str) -> str:
    """Names and values come from users' files, and must not steer a terminal or break an SVG."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
