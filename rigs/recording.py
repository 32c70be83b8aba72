"""Real engines that record their traffic, and what `replay` makes of their traces."""

import io
import itertools
import json
import random
from contextlib import ExitStack, redirect_stdout

from rigs import lookup, tiers
from rigs.commands import run_in_process
from rigs.tiny_models import HYBRID_OPTIONS
from rigs.traffic import Source, coding_agents
from vllm_ascend_cache.tools.replay.model import model_cost

TIERS = ("device", "host", "disk")
NUM_REPLICAS = 2
NUM_REQUESTS = 160
MAX_ERROR = 0.1
MAX_TOKENS = 3072
CHUNK_SIZE = 1024
# In the model's blocks, for the device, the host and the disk. The traffic overflows each.
_DENSE_SIZES, _HYBRID_SIZES = (40, 90, 160), (50, 90, 130)


def conversations(num_requests, block_size, max_tokens):
    """Token ids of agents' turns. A prompt ends inside a block."""
    traffic, rng = coding_agents(Source(0), num_users=12, first_prompt=8), random.Random(0)
    for blocks in itertools.islice(traffic, num_requests):
        tokens = [token for block in blocks for token in _tokens(random.Random(block), block_size)]
        yield tokens[: max_tokens - 2 * block_size] + _tokens(rng, rng.randrange(1, block_size - 1))


def replayed(*arguments):
    """The rows of `vllm-ascend-cache replay --json`."""
    with redirect_stdout(io.StringIO()) as printed:
        status = run_in_process("replay", *arguments, "--json")
    assert status == 0
    return json.loads(printed.getvalue())


def served_and_replayed(model, directory, num_requests=NUM_REQUESTS):
    """The tokens that each tier hit: as the engines counted them, and as `replay` does from their traces.

    The engines take requests in turn, one at a time. Each has a host tier, and they share a disk.
    """
    cost = model_cost(str(model))
    block_size = cost.hybrid.block_size if cost.hybrid else tiers.BLOCK
    sizes = _HYBRID_SIZES if cost.hybrid else _DENSE_SIZES
    device_gib, host_gib, disk_gib = (size * block_size * cost.bytes_per_token / 2**30 for size in sizes)
    # vLLM keeps one block as a placeholder.
    options = dict(num_gpu_blocks_override=sizes[0] + 1, kv_offloading_size=host_gib, max_num_seqs=2)
    options.update(max_model_len=MAX_TOKENS, max_num_batched_tokens=CHUNK_SIZE)
    options.update(HYBRID_OPTIONS if cost.hybrid else dict(skip_tokenizer_init=True))
    shared = tiers.disk(directory / "disk", f"{disk_gib}GiB") | {"VLLM_ASCEND_CACHE_TRACE_SECRET": "for two engines"}
    traces = [directory / f"trace-{index}.jsonl" for index in range(NUM_REPLICAS)]

    with ExitStack() as stack:
        engines = []
        for trace in traces:
            env = shared | {"VLLM_ASCEND_CACHE_TRACE_FILE": str(trace)}
            engines.append(stack.enter_context(tiers.start(model, trace.with_suffix(""), env, **options)))
        num_cached = 0
        for engine, prompt in zip(itertools.cycle(engines), conversations(num_requests, tiers.BLOCK, MAX_TOKENS)):
            (output,) = engine.generate([prompt], [dict(max_tokens=1, temperature=0)])
            num_cached += output.num_cached_tokens
            tiers.settle(engine)
        served = {tier: int(sum(tiers.count(engine, tier, "hits") for engine in engines)) for tier in TIERS[1:]}
        served = {"device": num_cached - sum(served.values()), **served}

    flags = dict(model=model, replicas=NUM_REPLICAS, route="round-robin", policy="default", gib=device_gib)
    flags.update(host_gib=host_gib, disk_gib=disk_gib, max_num_batched_tokens=CHUNK_SIZE)
    (row,) = replayed(*traces, *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items()))
    return served, {tier: row[f"{tier}_hit_tokens"] for tier in TIERS}


def disagreements(served, replayed):
    """Each tier's hits, and their sum, must be within `MAX_ERROR` of the engines'."""
    pairs = {tier: (served[tier], replayed[tier]) for tier in TIERS}
    pairs["all"] = sum(served.values()), sum(replayed.values())
    return {name: (real, ours) for name, (real, ours) in pairs.items() if not abs(ours - real) < MAX_ERROR * real}


def _tokens(rng, count):
    return rng.choices(range(lookup.VOCAB), k=count)
