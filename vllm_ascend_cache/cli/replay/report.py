"""Shows replay's results as a table or a plot."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import msgspec

from vllm_ascend_cache.cli.table import table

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


def as_table(results: Sequence[Result]) -> str:
    lru_hits = {result.blocks: result.hit_tokens for result in results if result.policy == "lru"}
    rows = []
    for result in results:
        row = {"Blocks": f"{result.blocks:,}", "Tokens": f"{result.blocks * result.block_size:,}"}
        if result.gib is not None:
            row["GiB"] = f"{result.gib:,.2f}"
        row |= {"Policy": result.policy, "Hit rate": f"{result.token_hit_rate:.1%}"}
        if lru_hits:
            baseline = lru_hits[result.blocks]
            row["Against LRU"] = f"{result.hit_tokens / baseline:.2f}x" if baseline else "-"
        if result.prefill_seconds_saved is not None:
            row["Prefill saved"] = _duration(result.prefill_seconds_saved)
        rows.append(row)
    return table(rows)


def _duration(seconds: float) -> str:
    if seconds >= 3600:
        return f"{seconds / 3600:,.1f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.1f} s"


def plot(results: Sequence[Result], title: str, path: Path) -> None:
    """Draw hit rate against size, one line for each policy."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator, NullFormatter, PercentFormatter

    figure = Figure(figsize=(7, 4.2), dpi=110, layout="constrained")
    axes = figure.subplots()
    for policy, marker in zip(dict.fromkeys(result.policy for result in results), "os^D", strict=False):
        own = [result for result in results if result.policy == policy]
        sizes = [result.gib or result.blocks for result in own]
        style = "--" if policy == "optimal" else "-"
        axes.plot(sizes, [result.token_hit_rate for result in own], marker + style, markersize=4, label=policy)
    axes.set_xscale("log")
    spans_little = max(result.blocks for result in results) <= 300 * min(result.blocks for result in results)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if spans_little else (1,)))
    axes.xaxis.set_major_formatter("{x:,.10g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_ylim(bottom=0)
    axes.set_xlabel("Cache size (GiB)" if results[0].gib else f"Cache size (blocks of {results[0].block_size} tokens)")
    axes.set_ylabel("Input tokens served from the cache")
    # A file's name is text, even with dollar signs in it.
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(path)
