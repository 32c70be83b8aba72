"""The configuration that one seed gives the simulation."""

from dataclasses import dataclass

from rigs.scheduler import LAYOUTS, NUM_STATE_GROUPS, STATE
from vllm_ascend_cache.kv_offload.tier_specs import DISK, STORE

MAX_BLOCKS = 10
ROOMY = 4000


@dataclass
class Setup:
    layout: str
    num_drafts: int
    async_scheduling: bool
    policy: str
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
    num_slots: int
    decode_reserve: int | None
    lag: float
    tiers: tuple[str, ...]
    has_two_engines: bool
    has_faults: bool
    # Chances in each step.
    resets: float
    aborts: float

    @classmethod
    def of(cls, rng):
        layout, num_drafts = rng.choice(["dense", "dense", "hybrid", "hybrid-states-first"]), rng.choice([0, 0, 0, 2])
        # The longest request must fit on its own.
        least = MAX_BLOCKS + (STATE in LAYOUTS[layout]) * NUM_STATE_GROUPS * (2 + num_drafts)
        tiers = rng.choice([(), (DISK,), (DISK,), (DISK, STORE)])
        return cls(
            layout,
            num_drafts,
            async_scheduling=rng.random() < 0.6,
            policy=rng.choice(["fcfs", "priority"]),
            max_num_seqs=rng.choice([2, 4, 8]),
            max_num_batched_tokens=rng.choice([20, 40, 64, 300]),
            num_blocks=least + rng.choice([0, 0, 4, 18, 150]),
            num_slots=rng.choice([5, 12, 40, 40, ROOMY]),
            decode_reserve=rng.choice([None, 0]),
            lag=rng.choice([0, 0.5, 0.9]),
            tiers=tiers,
            has_two_engines=bool(tiers) and rng.random() < 0.4,
            has_faults=bool(tiers) and rng.random() < 0.5,
            resets=rng.choice([0, 0.005, 0.03]),
            aborts=rng.choice([0, 0.03]),
        )
