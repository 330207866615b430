"""`python -m benchmarks.plot SAMPLES.json PLOT.png`: draws what `--json` has saved."""

import json
import re
import sys
from pathlib import Path
from statistics import median
from typing import Any

from matplotlib.figure import Figure


def _draw_hooks(axes: Any, results: dict[str, Any]) -> None:
    titles = [t for t in results if re.match("Scheduler, each (block|decode)|Worker|Metadata", t)]
    for row, title in enumerate(titles):
        samples = results[title]["samples"]
        ratios = [ours / peer for ours, peer in zip(samples["ours"], samples["vLLM"], strict=True)]
        middle = median(ratios)
        axes.barh(row, middle, xerr=[[middle - min(ratios)], [max(ratios) - middle]], color="C0")
    axes.axvline(1, color="C1", label="vLLM")
    axes.set_yticks(range(len(titles)), titles)
    axes.invert_yaxis()
    axes.set(title="The engine's time", xlabel="Ours, as a share of vLLM's connector")


def _draw_first_token(axes: Any, results: dict[str, Any]) -> None:
    for source, style in (("recompute", ":"), ("disk hit", "--"), ("RAM hit", "-")):
        rows = {
            int(match[1]): result["samples"]
            for title, result in results.items()
            if (match := re.fullmatch(rf"Time to first token, {source}, (\d+) tokens", title))
        }
        for name, colour in (("ours", "C0"), ("vLLM", "C1")):
            times = [median(samples[name]) for samples in rows.values()]
            axes.plot(list(rows), times, f"{style}o", color=colour, label=f"{source}, {name}", ms=3)
    axes.set(title="Time to first token", xlabel="Prompt tokens", ylabel="ms", yscale="log")
    axes.legend(fontsize="small")


def main(samples: str, target: str) -> None:
    results = json.loads(Path(samples).read_text())
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    _draw_hooks(left, results)
    _draw_first_token(right, results)
    figure.savefig(target, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
