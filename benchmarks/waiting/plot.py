"""The time to the first token, and the share that is on time, against the number of users."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.waiting.figures import PERCENT_ON_TIME

_PANELS = {"ttft": "Mean time to the first token, s", "prompt %": "First tokens on time, %"}
_LABELS = {
    "limit": "An idle chip with an infinite cache",
    "stock": "Without the plugin",
    "plugin": "Plugin, with the same KV memory",
    "plugin+pool=1.7": "Plugin, with 1.7 times the KV memory",
    "host+pool=1.7": "And a host tier",
}


def save(rows: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, len(_PANELS))
    for axes, (field, title) in zip(panels, _PANELS.items(), strict=True):
        for name in dict.fromkeys(row["variant"] for row in rows):
            points = [(row["users"], row[field]) for row in rows if row["variant"] == name]
            axes.plot(*zip(*points, strict=True), marker="o", markersize=4, label=_LABELS.get(name, name))
        axes.set(xlabel="Users on one chip", title=title)
        axes.grid(alpha=0.3)
    panels[0].set_ylim(bottom=0)
    panels[0].legend()
    panels[1].axhline(PERCENT_ON_TIME, color="grey", linestyle="--", linewidth=1)
    figure.suptitle("A model of a 310P, not a card's times")
    figure.savefig(path, dpi=100)
