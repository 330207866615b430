"""How many copies one block takes, in real models' layouts. Needs no GPU."""

from pathlib import Path

from tests.layouts.caches import piece_counts
from tests.layouts.fixture import CASES


def run(folder: Path) -> None:
    print("\nPieces for one block of each group: vLLM, ours, and ours in scattered frames")
    for case in CASES:
        totals = map(sum, zip(*piece_counts(case), strict=True))
        print(f"  {case.name:<52}" + "".join(f"{total:>6}" for total in totals))
