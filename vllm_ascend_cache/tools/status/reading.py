"""One replica's row, from its page of metrics."""

import math
from collections import Counter
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from vllm_ascend_cache.request_options import CACHES, DEVICE

# By a sample's name and its one label that matters here, summed over the engines.
Samples = Counter[tuple[str, str]]

_LABELS = ("tier", "cause", "source")
_PROMPT_TOKENS = "vllm:prompt_tokens_total"
_FIRST_TOKEN = "vllm:time_to_first_token_seconds"
_TROUBLES = ("errors", "timeouts", "damaged_blocks")


@dataclass
class Row:
    """The fields are those of `--json`."""

    url: str
    up: bool = False
    # Why it is not up.
    error: str | None = None
    running: int | None = None
    waiting: int | None = None
    mean_first_token_seconds: float | None = None
    prompt_tokens: int = 0
    hit_tokens: dict[str, int] = field(default_factory=dict)
    missed_tokens: dict[str, int] = field(default_factory=dict)
    main_miss_cause: str | None = None
    # Each is "ok", "down", or what went wrong how often.
    tiers: dict[str, str] = field(default_factory=dict)


def samples_of(page: str) -> Samples:
    """Raises ValueError for any other page."""
    samples: Samples = Counter()
    for sample in (one for family in text_string_to_metric_families(page) for one in family.samples):
        if math.isfinite(sample.value):
            key = sample.name, next(filter(None, map(sample.labels.get, _LABELS)), "")
            is_health = sample.name == "vllm:kv_tier_up"
            samples[key] = min(samples.get(key, 1), sample.value) if is_health else samples[key] + sample.value  # type: ignore[assignment]
    if not any(name.startswith("vllm:") for name, _ in samples):
        raise ValueError
    return samples


def row_of(url: str, now: Samples, before: Samples) -> Row:
    """Counters count from `before`, unless the replica has restarted since."""
    counted = now.copy()
    if now[_PROMPT_TOKENS, ""] >= before[_PROMPT_TOKENS, ""]:
        counted.subtract(before)

    def by_label(wanted: str) -> dict[str, int]:
        return {label: max(0, int(value)) for (name, label), value in counted.items() if name == wanted}

    def health(tier: str) -> str:
        counts = {name: int(counted[f"vllm:kv_tier_{name}_total", tier]) for name in _TROUBLES}
        troubles = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in counts.items() if count > 0)
        return (troubles or "ok") if now.get(("vllm:kv_tier_up", tier), 1) else "down"

    hits, missed = by_label("vllm:kv_tier_hits_total"), by_label("vllm:prompt_tokens_missed_total")
    hits[DEVICE] = by_label("vllm:prompt_tokens_by_source_total").get("local_cache_hit", 0)
    num_answers = counted[f"{_FIRST_TOKEN}_count", ""]
    return Row(
        url,
        up=True,
        running=int(now["vllm:num_requests_running", ""]),
        waiting=int(now["vllm:num_requests_waiting", ""]),
        mean_first_token_seconds=round(counted[f"{_FIRST_TOKEN}_sum", ""] / num_answers, 3) if num_answers else None,
        prompt_tokens=int(counted[_PROMPT_TOKENS, ""]),
        hit_tokens={cache: hits[cache] for cache in CACHES if cache in hits},
        missed_tokens=missed,
        main_miss_cause=max(missed, key=missed.__getitem__) if any(missed.values()) else None,
        tiers={tier: health(tier) for tier in CACHES if tier in hits and tier != DEVICE},
    )
