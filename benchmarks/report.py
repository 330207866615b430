"""Runs contenders in turn, round after round, and prints their ratios with the spread."""

from collections.abc import Callable, Mapping
from statistics import median
from typing import Any

RESULTS: dict[str, dict[str, Any]] = {}
"""All that has been printed, by title."""


def take_turns(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[Any]]:
    samples: dict[str, list[Any]] = {name: [] for name in contenders}
    for number in range(rounds):
        # Neither always goes first, in case one leaves work behind.
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            samples[name].append(contenders[name]())
    return samples


def compare(
    title: str, unit: str, contenders: Mapping[str, Callable[[], float]], rounds: int = 5
) -> None:
    print_ratios(title, unit, take_turns(contenders, rounds))


def print_ratios(title: str, unit: str, samples: Mapping[str, list[float]]) -> None:
    """The first contender is the base of the ratios."""
    RESULTS[title] = {"unit": unit, "samples": dict(samples)}
    print(f"\n{title}")
    base = next(iter(samples.values()))
    for name, values in samples.items():
        ratios = [value / reference for value, reference in zip(values, base, strict=True)]
        spread = f"{median(ratios):.3f}x ({min(ratios):.3f}-{max(ratios):.3f})"
        print(f"  {name:<36}{median(values):>10.4g} {unit}  {spread}", flush=True)
