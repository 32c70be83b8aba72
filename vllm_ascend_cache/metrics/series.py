"""The names and meanings of our Prometheus series."""

from typing import Literal, NamedTuple


class Series(NamedTuple):
    name: str
    kind: Literal["counter", "gauge"]
    help: str
    label: tuple[str, str] | None = None

    @property
    def sample_name(self) -> str:
        return f"{self.name}_total" if self.kind == "counter" else self.name

    def labels(self, model_name: str, engine: int) -> dict[str, str]:
        return {"model_name": model_name, "engine": str(engine), **dict([self.label] if self.label else [])}


class BlockStats(NamedTuple):
    """One value for each of `BLOCK_SERIES`."""

    slots: int
    free: int
    cached: int
    running: int
    reserved: int
    held_by_priority: int
    deferred_for_slots: int
    deferred_for_blocks: int
    deferred_for_reserve: int
    evicted: int
    asked_again: int

    def summary(self, slots_used: int) -> str:
        return (
            f"Slots: {slots_used}/{self.slots}, "
            f"Blocks: {self.running} running, {self.cached} cached, {self.free} free "
            f"({self.reserved} reserved, {self.held_by_priority} held by priority), "
            f"Deferred: {self.deferred_for_slots} for slots, {self.deferred_for_blocks} for blocks, "
            f"{self.deferred_for_reserve} for the reserve, "
            f"Evicted: {self.evicted} ({self.asked_again} asked for again)"
        )


class Misses(NamedTuple):
    """Prompt tokens by the cause of their miss. One value for each of `MISS_SERIES`."""

    new: int = 0
    changed: int = 0
    evicted: int = 0
    partial_block: int = 0
    no_state: int = 0
    tier_down: int = 0
    options: int = 0


BLOCK_SERIES = (
    Series("vllm:num_request_slots", "gauge", "Number of requests that can run at once."),
    *(
        Series("vllm:kv_cache_blocks", "gauge", "Device blocks by state. They add up to the pool.", ("state", state))
        for state in ("free", "cached", "running")
    ),
    Series("vllm:kv_cache_reserved_blocks", "gauge", "Free or cached blocks promised to started requests."),
    Series("vllm:kv_cache_priority_blocks", "gauge", "Cached or running blocks under a live cache_priority."),
    *(
        Series("vllm:admissions_deferred", "counter", "Requests whose turn came and had to wait.", ("reason", reason))
        for reason in ("slots", "blocks", "reserve")
    ),
    Series("vllm:kv_cache_evictions", "counter", "Cached blocks evicted from the device."),
    Series("vllm:kv_cache_evictions_asked_again", "counter", "Evicted blocks that a later request needed."),
)
SAVED_SERIES = tuple(
    Series("vllm:prefill_saved_seconds", "counter", "Prefill time that hits saved, at the measured speed.", label)
    for label in (("source", "device"), ("source", "tiers"))
)
WAIT_CAUSES = ("arrival", "turn", "room", "restore", "compute")
WAIT_SERIES = tuple(
    Series("vllm:first_token_wait_seconds", "counter", "Time before first tokens, over all requests.", ("cause", cause))
    for cause in WAIT_CAUSES
)
MISS_SERIES = tuple(
    Series("vllm:prompt_tokens_missed", "counter", "Prompt tokens that no cache gave.", ("cause", cause))
    for cause in Misses._fields
)
INVALID_ROWS = Series("vllm:sampler_invalid_rows", "counter", "Rows of logits that held no token to draw.")

TIER_METRICS: dict[str, tuple[Literal["counter", "gauge"], str]] = {
    "capacity_bytes": ("gauge", "The tier's budget."),
    "used_bytes": ("gauge", "Bytes that the tier holds."),
    "queries": ("counter", "Tokens that the device and the nearer tiers lacked."),
    "hits": ("counter", "Tokens restored from the tier."),
    "read_bytes": ("counter", "Bytes read from the tier."),
    "read_seconds": ("counter", "Time spent reading from the tier, summed over threads."),
    "written_bytes": ("counter", "Bytes written to the tier."),
    "write_seconds": ("counter", "Time spent writing to the tier."),
    "dropped_blocks": ("counter", "Blocks not stored because the tier was full, slow or failing."),
    "damaged_blocks": ("counter", "Stored blocks that failed their checks, and were computed again."),
    "errors": ("counter", "Failed calls to the tier's storage."),
    "timeouts": ("counter", "Requests that stopped waiting for the tier."),
    "up": (
        "gauge",
        "Whether the tier is in use: 0 while its storage is down, hangs or has a reset to confirm.",
    ),
    "suspended_requests": ("gauge", "Requests that began before a reset or a weight change, and so store nothing."),
}
_LACKING = {
    "host": ("damaged_blocks", "errors", "timeouts", "up"),
    "disk": ("suspended_requests",),
    "store": ("suspended_requests", "capacity_bytes", "used_bytes"),
}
TIER_METRICS_OF = {tier: tuple(name for name in TIER_METRICS if name not in _LACKING[tier]) for tier in _LACKING}
# The host's metrics that the first rank's worker reports, since it does the copying.
COPY_METRICS = ("read_bytes", "read_seconds", "written_bytes", "write_seconds")
MEDIA_METRICS: dict[str, tuple[Literal["counter", "gauge"], str]] = {
    "queries": ("counter", "Images, videos and other items looked up."),
    "hits": ("counter", "Items found."),
    "evictions": ("counter", "Items that made way for others."),
    "bytes": ("gauge", "Bytes that the cache holds."),
}


def media_series(cache: str, name: str) -> Series:
    return Series(f"vllm:mm_host_cache_{name}", *MEDIA_METRICS[name], ("cache", cache))


def tier_series(tier: str, name: str) -> Series:
    return Series(f"vllm:kv_tier_{name}", *TIER_METRICS[name], ("tier", tier))


# A page has one row of these for each engine. A cell holds its value plus one, so that 0 means never written.
SERIES = (
    *BLOCK_SERIES,
    *SAVED_SERIES,
    *WAIT_SERIES,
    *MISS_SERIES,
    INVALID_ROWS,
    *(tier_series(tier, name) for tier, names in TIER_METRICS_OF.items() for name in names),
    *(media_series(cache, name) for cache in ("encoder", "processor") for name in MEDIA_METRICS),
)
