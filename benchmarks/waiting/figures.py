"""What each request went through, and the figures that sum it up."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from benchmarks.waiting.conversations import Turn

CAUSES = NO_ROOM, BEHIND_OTHERS, RESTORE, EVICTED, TAIL, ANSWER, NEW = (
    *("no room", "behind others", "restore"),
    *("evicted", "tail", "answer", "new"),
)
# A first token is on time within these seconds plus twice its time on an idle chip.
SLACK_SECONDS = 3.0
LONGEST_SMOOTH_GAP = 1.0
# On an idle chip, a long prompt takes at least this.
LONG_SECONDS = 20.0
PERCENT_ON_TIME = 90


@dataclass(eq=False)
class Record:
    turn: Turn
    arrived_at: float
    # With a perfect cache: the tokens that would hit, and the time to the first token on an idle chip.
    num_known_tokens: int
    idle_ttft: float
    ttft: float | None = None
    last_token_at: float = 0.0
    num_computed_tokens: int = 0
    # How often each time between two tokens occurred.
    gaps: Counter[float] = field(default_factory=Counter)
    # Seconds before the first token, by cause.
    waits: Counter[str] = field(default_factory=Counter)

    def add_token(self, now: float) -> None:
        if self.ttft is None:
            self.ttft = now - self.arrived_at
        else:
            self.gaps[now - self.last_token_at] += 1
        self.last_token_at = now


def figures_of(records: list[Record]) -> dict[str, float]:
    ttfts, gaps = Counter(record.ttft for record in records), Counter()
    for record in records:
        gaps.update(record.gaps)
    slowdowns = [record.ttft / record.idle_ttft for record in records if record.idle_ttft >= LONG_SECONDS] or [0.0]
    return {
        "ttft": fmean(record.ttft for record in records),
        **{f"p{percent}": _percentile(ttfts, percent) for percent in (50, 90, 99)},
        "gap p99": _percentile(gaps, 99),
        "gap max": max(gaps, default=0.0),
        "completion": fmean(record.last_token_at - record.arrived_at for record in records),
        "tokens": fmean(record.num_computed_tokens for record in records),
        "prompt %": 100 * fmean(record.ttft <= SLACK_SECONDS + 2 * record.idle_ttft for record in records),
        "smooth %": 100 * fmean(max(record.gaps, default=0) <= LONGEST_SMOOTH_GAP for record in records),
        "long mean": fmean(slowdowns),
        "long max": max(slowdowns),
        **{cause: fmean(record.waits[cause] for record in records) for cause in CAUSES},
    }


def users_carried(percent_on_time: dict[int, float]) -> str:
    """The number of users at which too few first tokens are on time, interpolated between those that were run."""
    loads = sorted(percent_on_time)
    if percent_on_time[loads[0]] < PERCENT_ON_TIME:
        return f"<{loads[0]}"
    for fewer, more in pairwise(loads):
        above, below = percent_on_time[fewer], percent_on_time[more]
        if below < PERCENT_ON_TIME:
            return f"{fewer + (more - fewer) * (above - PERCENT_ON_TIME) / (above - below):.1f}"
    return f">{loads[-1]}"


def _percentile(counts: Counter[float], percent: int) -> float:
    num_wanted, num_seen = percent / 100 * counts.total(), 0
    for value, count in sorted(counts.items()):
        num_seen += count
        if num_seen >= num_wanted:
            return value
    return 0.0
