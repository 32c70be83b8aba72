"""Shows replay's results as a table or a plot."""

import itertools
import warnings
from collections.abc import Sequence
from pathlib import Path

import msgspec

from vllm_ascend_cache.tools.table import table

PLOT_SUFFIXES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


class Result(msgspec.Struct, omit_defaults=True):
    """One object of `--json`."""

    policy: str
    blocks: int
    token_hit_rate: float
    block_size: int
    hit_tokens: int
    input_tokens: int
    gib: float | None = None
    prefill_seconds_saved: float | None = None
    replicas: int | None = None
    route: str | None = None
    host_gib: float | None = None
    disk_gib: float | None = None
    device_hit_tokens: int | None = None
    host_hit_tokens: int | None = None
    disk_hit_tokens: int | None = None

    @property
    def set_up(self) -> tuple[object, ...]:
        return self.blocks, self.host_gib, self.disk_gib, self.route


def as_table(results: Sequence[Result]) -> str:
    lru_hits = {result.set_up: result.hit_tokens for result in results if result.policy == "lru"}
    has_host, has_disk = any(result.host_gib for result in results), any(result.disk_gib for result in results)
    rows = []
    for result in results:
        row = {"Blocks": f"{result.blocks:,}", "Tokens": f"{result.blocks * result.block_size:,}"}
        if result.gib is not None:
            row["GiB"] = f"{result.gib:,.2f}"
        if has_host:
            row["Host GiB"] = f"{result.host_gib:,g}"
        if has_disk:
            row["Disk GiB"] = f"{result.disk_gib:,g}"
        if result.route:
            row["Route"] = result.route
        row |= {"Policy": result.policy, "Hit rate": f"{result.token_hit_rate:.1%}"}
        if has_host:
            row["Device"] = _share(result.device_hit_tokens, result)
            row["Host"] = _share(result.host_hit_tokens, result)
        if has_disk:
            row["Disk"] = _share(result.disk_hit_tokens, result)
        if lru_hits:
            baseline = lru_hits[result.set_up]
            row["Against LRU"] = f"{result.hit_tokens / baseline:.2f}x" if baseline else "-"
        if result.prefill_seconds_saved is not None:
            row["Prefill saved"] = _duration(result.prefill_seconds_saved)
        rows.append(row)
    return table(rows)


def _share(num_tokens: int | None, result: Result) -> str:
    return "-" if num_tokens is None else f"{num_tokens / max(1, result.input_tokens):.1%}"


def _duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.1f} s"


def _sizes(result: Result) -> dict[str, float]:
    """By the label of their axis."""
    device = "Cache size (GiB)" if result.gib else f"Cache size (blocks of {result.block_size} tokens)"
    tiers = {"Host tier (GiB)": result.host_gib or 0, "Disk (GiB)": result.disk_gib or 0}
    return {device: result.gib or result.blocks, **tiers}


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """Draw hit rate against size, of the nearest tier that has several, with a line for each choice of the rest."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

    values = {name: {_sizes(result)[name] for result in results} for name in _sizes(results[0])}
    x_name, *other_names = [name for name in values if len(values[name]) > 1] or list(values)[:1]
    lines: dict[str, list[Result]] = {}
    for result in results:
        parts = [result.policy, result.route, *(f"{name}: {_sizes(result)[name]:,g}" for name in other_names)]
        lines.setdefault(", ".join(filter(None, parts)), []).append(result)

    figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for (label, own), marker in zip(lines.items(), itertools.cycle("os^D")):
        points = sorted((_sizes(result)[x_name], result.token_hit_rate) for result in own)
        style = "--" if own[0].policy == "optimal" else "-"
        axes.plot(*zip(*points, strict=True), marker + style, markersize=4, label=label)
    if smallest := min(values[x_name]):
        axes.set_xscale("log")
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(values[x_name]) <= 300 * smallest else (1,)))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=0)
    axes.set_xlabel(x_name)
    axes.set_ylabel("Input tokens served from the cache")
    # A file's name is text, even with dollar signs in it.
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path)
