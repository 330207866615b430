"""Runs contenders in turn, round after round, and prints their ratios with the spread."""

from collections.abc import Callable, Mapping
from statistics import median


def compare(
    title: str, unit: str, contenders: Mapping[str, Callable[[], float]], rounds: int = 5
) -> None:
    """The first contender is the base of the ratios."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    print_ratios(title, unit, samples)


def print_ratios(title: str, unit: str, samples: Mapping[str, list[float]]) -> None:
    print(f"\n{title}")
    base = next(iter(samples.values()))
    for name, values in samples.items():
        ratios = [value / reference for value, reference in zip(values, base, strict=True)]
        spread = f"{median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"  {name:<36}{median(values):>10.4g} {unit}  {spread}", flush=True)
