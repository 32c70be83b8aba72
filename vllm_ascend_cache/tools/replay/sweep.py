"""Replays a trace with every combination of the sizes, routes and policies that were asked for."""

import argparse
import itertools
import math
from typing import NamedTuple

from tqdm import tqdm

from vllm_ascend_cache.kv_offload.tier_specs import MOST_STAGING_BYTES
from vllm_ascend_cache.tools.options import Refusal
from vllm_ascend_cache.tools.replay import ROUTES
from vllm_ascend_cache.tools.replay.caches.block_cache import Shape
from vllm_ascend_cache.tools.replay.caches.deployment import Deployment, replay_deployment, replay_optimal
from vllm_ascend_cache.tools.replay.model import ModelCost
from vllm_ascend_cache.tools.replay.reader import Trace
from vllm_ascend_cache.tools.replay.report import Result

NUM_DEFAULT_SIZES = 6
# The most that a server takes, to stage a disk's blocks, when it is given no host tier.
STAGING_GIB = MOST_STAGING_BYTES / 2**30
_GIB = 1 << 30


class _Case(NamedTuple):
    # In the trace's blocks.
    blocks: int
    host_gib: float
    disk_gib: float
    route: str
    policy: str


def measure(args: argparse.Namespace, trace: Trace, cost: ModelCost | None) -> list[Result]:
    """Raises Refusal, before any replay, for a size that holds nothing."""
    sizes = sorted(set(_device_sizes(args, trace, cost)))
    pairs = itertools.product(args.host_gib or [0.0], args.disk_gib or [0.0])
    tiers = sorted({(host or (STAGING_GIB if disk else 0.0), disk) for host, disk in pairs})
    routes = dict.fromkeys(args.route or (ROUTES if (args.replicas or 1) > 1 else ROUTES[:1]))
    policies = dict.fromkeys(args.policy or ("default", "lru"))
    cases = [_Case(size, *pair, *rest) for size, pair, *rest in itertools.product(sizes, tiers, routes, policies)]
    deployments = [_deployment(args, trace, cost, case) for case in cases]

    results = []
    # `disable=None` draws the bar on a terminal only.
    with tqdm(total=len(cases) * len(trace.prompts), unit="req", leave=False, disable=None) as bar:
        for case, deployment in zip(cases, deployments, strict=True):
            bar.set_description(f"{case.policy}, {case.blocks:,} blocks")
            results.append(_result(args, trace, cost, case, _hit_tokens(trace, deployment, case.policy, bar)))
    return results


def _device_sizes(args: argparse.Namespace, trace: Trace, cost: ModelCost | None) -> list[int]:
    if args.blocks:
        return args.blocks
    if args.gib and cost:
        return [_num_blocks("--gib", gib, cost.bytes_per_token * trace.block_size) for gib in args.gib]
    num_distinct = len(set(itertools.chain.from_iterable(trace.prompts)))
    if cost and cost.hybrid:
        # Each request can leave a state at its end, and one where it parts from another.
        state_tokens = cost.hybrid.num_state_blocks * cost.hybrid.block_size
        num_distinct += 2 * (len(trace.prompts) + 1) * state_tokens // trace.block_size
    top = math.ceil(math.log2(max(1, num_distinct)))
    return [1 << max(0, top - 2 * step) for step in reversed(range(NUM_DEFAULT_SIZES))]


def _num_blocks(flag: str, gib: float, block_bytes: int) -> int:
    if 0 < gib * _GIB < block_bytes:
        raise Refusal(f"{flag} {gib:g} holds no block: one takes {block_bytes / _GIB:.3g} GiB")
    return int(gib * _GIB // block_bytes)


def _deployment(args: argparse.Namespace, trace: Trace, cost: ModelCost | None, case: _Case) -> Deployment:
    shape = cost.hybrid if cost and cost.hybrid else Shape(trace.block_size)
    device_blocks = case.blocks * trace.block_size // shape.block_size
    deployment = Deployment(shape, device_blocks, num_replicas=args.replicas or 1, route=case.route)
    if cost is None:
        return deployment
    block_bytes = cost.bytes_per_token * shape.block_size
    return deployment._replace(
        host_blocks=_num_blocks("--host-gib", case.host_gib, block_bytes),
        disk_blocks=_num_blocks("--disk-gib", case.disk_gib, block_bytes),
        chunk_size=args.max_num_batched_tokens,
        state_fill=cost.state_fill,
    )


def _hit_tokens(trace: Trace, deployment: Deployment, policy: str, bar: tqdm) -> list[int]:
    """By tier, or as one figure for "optimal", which has no tiers."""
    is_optimal = policy == "optimal"
    hits = zip(replay_optimal(trace, deployment)) if is_optimal else replay_deployment(trace, deployment, policy)
    totals: list[int] = []
    for hit in hits:
        totals = list(map(sum, itertools.zip_longest(totals, hit, fillvalue=0)))
        bar.update()
    return totals


def _result(args: argparse.Namespace, trace: Trace, cost: ModelCost | None, case: _Case, hits: list[int]) -> Result:
    hit_tokens, speed = sum(hits), args.prefill_speed or (cost and cost.prefill_tokens_per_second)
    result = Result(
        policy=case.policy,
        blocks=case.blocks,
        token_hit_rate=hit_tokens / max(1, trace.num_input_tokens),
        block_size=trace.block_size,
        hit_tokens=hit_tokens,
        input_tokens=trace.num_input_tokens,
        gib=case.blocks * trace.block_size * cost.bytes_per_token / _GIB if cost else None,
        prefill_seconds_saved=hit_tokens / speed if speed else None,
    )
    if args.replicas or args.route:
        result.replicas, result.route = args.replicas or 1, case.route
    if args.host_gib or args.disk_gib:
        result.host_gib, result.disk_gib = case.host_gib, case.disk_gib
        if case.policy != "optimal":
            result.device_hit_tokens, result.host_hit_tokens, result.disk_hit_tokens = hits
    return result
