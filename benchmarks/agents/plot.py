"""`python -m benchmarks.agents.plot ROWS.json PLOT.png`: draws what `--json` has saved."""

import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Row = dict[str, Any]
_LABELS = {"none": "vLLM, no connector", "ours": "This plugin"}


def _lines(rows: list[Row]) -> dict[str, list[Row]]:
    """For each number of agents, vLLM's best is its contender with the most turns."""
    lines: dict[str, dict[int, Row]] = defaultdict(dict)
    for row in sorted(rows, key=lambda row: row["turns_an_hour"]):
        if row["is_vllm"]:
            lines["vLLM at its best"][row["agents"]] = row
        if row["name"] == "none" or not row["is_vllm"]:
            lines[_LABELS.get(row["name"], row["name"])][row["agents"]] = row
    return {label: [line[n] for n in sorted(line)] for label, line in sorted(lines.items())}


def draw(rows: list[Row], target: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    turns, waits = figure.subplots(1, 2)
    for number, (label, line) in enumerate(_lines(rows).items()):
        agents, style = [row["agents"] for row in line], {"color": f"C{number}", "ms": 4}
        turns.plot(agents, [row["turns_an_hour"] for row in line], "-o", label=label, **style)
        waits.plot(agents, [row["median_wait_s"] for row in line], "-o", **style)
        waits.plot(agents, [row["p99_wait_s"] for row in line], ":o", **style)
    turns.set(title="Turns an hour, in modelled time", xlabel="Agents", ylim=0)
    turns.legend(fontsize="small")
    waits.set(title="Seconds to the first token", xlabel="Agents", yscale="log")
    waits.legend(waits.lines[:2], ["median", "99th percentile"], fontsize="small")
    figure.savefig(target, dpi=90)


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]))
