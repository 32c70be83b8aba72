"""What the real device pool keeps."""

import time

import pytest

from rigs.scheduler import ATTENTION, LAYOUTS
from tests.e2e.scheduler.support import BLOCK, CheckedRig, flood, prompt, stats
from vllm_ascend_cache.eviction import POLICIES

POOL = 64
URGENT = {"cache_priority": 80}
each_layout = pytest.mark.parametrize("layout", ["dense", "hybrid", "hybrid-states-first", "window"])


def survives_a_flood(rig, xargs, pause=0):
    tokens = prompt(4)
    assert rig.serve(tokens, xargs=xargs) == 0
    time.sleep(pause)
    flood(rig)
    hit = rig.serve(tokens)
    assert hit in (0, 4 * BLOCK)
    return hit > 0


@each_layout
@pytest.mark.parametrize("policy", POLICIES)
def test_a_priority_survives_a_flood(layout, policy):
    rig = CheckedRig(POOL, layout=layout, options={"retention_policy": policy})
    assert not survives_a_flood(rig, None)
    assert survives_a_flood(rig, URGENT)


@pytest.mark.parametrize("mode", [dict(async_scheduling=True), dict(connector=True, async_scheduling=True)])
def test_a_priority_survives_when_blocks_are_freed_late(mode):
    assert survives_a_flood(CheckedRig(POOL, **mode), URGENT)


@pytest.mark.parametrize(
    ("options", "xargs"),
    [
        ({}, URGENT | {"cache_ttl": 0.01}),
        ({"max_ttl": 0.01}, URGENT | {"cache_ttl": 1000}),
        ({"max_ttl": 0.01}, URGENT),
        ({"max_priority": 0}, URGENT),
        ({"priority_share": 0}, URGENT),
    ],
)
def test_a_priority_ends_and_obeys_the_operator(options, xargs):
    rig = CheckedRig(POOL, options=options)
    assert not survives_a_flood(rig, xargs, pause=0.02)
    assert stats(rig).held_by_priority == 0


@pytest.mark.parametrize(("ceiling", "survivor"), [(100, 0), (10, 1)])
def test_the_higher_priority_wins_unless_the_ceiling_makes_them_equal(ceiling, survivor):
    rig = CheckedRig(POOL, options={"max_priority": ceiling, "priority_share": 4 / POOL})
    prompts = [prompt(4), prompt(4)]
    rig.serve(prompts[0], xargs={"cache_priority": 90})
    rig.serve(prompts[1], xargs={"cache_priority": 20})
    flood(rig)
    assert rig.serve(prompts[survivor]) == 4 * BLOCK
    assert rig.serve(prompts[1 - survivor]) == 0


@each_layout
def test_priority_holds_a_bounded_share(layout):
    rig = CheckedRig(POOL, layout=layout)
    for _ in range(POOL):
        rig.serve(prompt(4), xargs=URGENT)
    assert POOL // 2 - 4 <= stats(rig).held_by_priority <= POOL // 2
    ordinary = prompt(4)
    rig.serve(ordinary)
    assert rig.serve(ordinary) == 4 * BLOCK


def test_priority_never_blocks_admission():
    rig = CheckedRig(POOL, options={"priority_share": 1})
    rig.serve(prompt(POOL - 1), xargs=URGENT)
    assert stats(rig).held_by_priority == POOL - 1
    request = rig.add(prompt(POOL - 1))
    rig.step()
    assert request.is_finished()


def test_a_priority_stays_within_its_cache_salt():
    rig, tokens = CheckedRig(POOL), prompt(4)
    assert rig.serve(tokens, xargs=URGENT, cache_salt="paying") == 0
    assert rig.serve(tokens, cache_salt="other") == 0
    flood(rig)
    assert rig.serve(tokens, cache_salt="other") == 0
    assert rig.serve(tokens, cache_salt="paying") == 4 * BLOCK


@pytest.mark.parametrize("xargs", [{"cache_priority": "high"}, URGENT | {"cache_ttl": float("nan")}])
def test_a_bad_value_that_reaches_the_engine_is_no_priority(xargs):
    assert not survives_a_flood(CheckedRig(POOL), xargs)


@pytest.mark.parametrize("layout", ["dense", "hybrid"])
def test_prompts_that_keep_coming_back_outlast_a_scan(layout):
    """Between two uses of a favourite come more blocks than the pool holds, so LRU never hits."""

    def late_hits(**options):
        rig, favourites, hits = CheckedRig(POOL, layout=layout, **options), [prompt(4) for _ in range(4)], []
        for _ in range(30):
            hits += [rig.serve(tokens) for tokens in favourites]
            flood(rig, num_pools=1)
        return sum(hits[-40:]) / (40 * 4 * BLOCK)

    assert late_hits(stock=True) == late_hits(options={"retention_policy": "lru"}) == 0
    assert late_hits() >= 0.75


@pytest.mark.parametrize("policy", POLICIES)
def test_blank_blocks_go_first_and_then_tails_before_heads(policy):
    rig, tokens = CheckedRig(10, options={"retention_policy": policy}), prompt(8)
    rig.serve(tokens)
    for _ in range(20):
        rig.serve(prompt(0))
    assert stats(rig).evicted == 0
    rig.serve(prompt(4))
    assert stats(rig).evicted == 3
    assert rig.serve(tokens) == 5 * BLOCK
    assert stats(rig).asked_again == 3


def test_a_second_copy_of_a_block_goes_before_any_other():
    rig, older, exact = CheckedRig(9), prompt(3), prompt(3, extra=0)
    rig.serve(older)
    for _ in range(20):
        # A prompt that ends on a block boundary has its last block computed again.
        rig.serve(exact)
    assert rig.serve(older) == 3 * BLOCK
    assert rig.serve([*exact, 1]) == 3 * BLOCK


@pytest.mark.parametrize("layout", ["hybrid", "hybrid-states-first"])
@pytest.mark.parametrize("policy", POLICIES)
def test_a_state_lives_as_long_as_its_prefix_and_no_longer(policy, layout):
    """The state is freed when decoding moves on, long before the attention blocks are."""
    rig, tokens = CheckedRig(POOL, layout=layout, options={"retention_policy": policy}), prompt(4)
    request = rig.add(tokens, 8 * BLOCK)
    while not request.is_finished():
        rig.add(prompt(1))
        rig.step()
    assert stats(rig).evicted > POOL
    rig.drain()
    assert rig.serve(tokens) == 4 * BLOCK

    attention_group = LAYOUTS[layout].index(ATTENTION)
    state_groups = set(range(rig.manager.num_kv_cache_groups)) - {attention_group}
    last_block = request.block_hashes[3]
    while rig.pool.get_cached_block(last_block, [attention_group]):
        rig.pool.get_new_blocks(1)
    assert not any(rig.pool.get_cached_block(last_block, [group]) for group in state_groups)


@pytest.mark.line("0.35")
@pytest.mark.parametrize(("xargs", "hit"), [(None, 0), (URGENT, 4 * BLOCK)])
def test_a_state_that_vllm_demotes_goes_first_unless_it_has_a_priority(xargs, hit):
    rig, opening = CheckedRig(POOL, layout="hybrid"), prompt(4)
    rig.serve(opening, xargs=xargs)
    second_turn = opening + prompt(2, extra=0)
    assert rig.serve(second_turn) == 4 * BLOCK
    assert rig.serve(second_turn + prompt(2, extra=0)) == 6 * BLOCK
    rig.pool.free_blocks(rig.pool.get_new_blocks(stats(rig).free + 3))
    assert rig.serve(opening) == hit


def test_a_reset_forgets_contents_and_priorities():
    rig, tokens = CheckedRig(POOL), prompt(4)
    rig.serve(tokens, xargs=URGENT)
    assert rig.scheduler.reset_prefix_cache()
    assert (stats(rig).free, stats(rig).held_by_priority) == (POOL, 0)
    assert rig.serve(tokens) == 0
    flood(rig)
    assert rig.serve(tokens) == 0
