"""Draws the planner's curves."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, PercentFormatter

from ..errors import UsageError
from ..sizes import format_size


def draw(rows: list[dict[str, Any]], path: Path, title: str, policy: str) -> None:
    rows = sorted(rows, key=lambda row: row["blocks"])
    curves = {
        "optimum_hit_ratio": ("offline optimum", ":"),
        "hit_ratio_with_disk": (f"{policy}, with disk", "-.o"),
        "hit_ratio": (policy, "-o"),
        "lru_hit_ratio": ("LRU", "--s"),
    }
    in_bytes = "bytes" in rows[0]
    sizes = [row["bytes" if in_bytes else "blocks"] for row in rows]
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    for name, (label, style) in curves.items():
        if name in rows[0]:
            axes.plot(sizes, [row[name] for row in rows], style, label=label, markersize=4)
    axes.set(xscale="log", title=title, xlabel="RAM" if in_bytes else "Blocks", ylabel="Hit ratio")
    axes.set_xticks(sizes, [format_size(size) if in_bytes else f"{size:,}" for size in sizes])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.set_ylim(bottom=0)
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path, dpi=100)
    except (OSError, ValueError) as error:
        raise UsageError(f"--plot: {path} can't be written: {error}.") from None
