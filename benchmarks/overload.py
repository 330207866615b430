"""Agents through `vllm serve`, in real time, with admission and without."""

from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

from torch_cpu_platform.tiny_models import write_models

from tests.engine.agents import Outcome, run_agents, small_server
from tests.engine.harness import Server

from .report import print_ratios, take_turns

_SETTINGS = {"without admission": {"max_hold_s": 0}, "ours": {}}


def _round(served: Server, seeds: "count[int]") -> Outcome:
    return run_agents(served, next(seeds))


def run(folder: Path) -> None:
    write_models(folder)
    with ExitStack() as stack:
        contenders = {}
        for name, settings in _SETTINGS.items():
            served = stack.enter_context(small_server(folder / "full", folder / name, **settings))
            contenders[name] = partial(_round, served, count())
        runs = take_turns(contenders, 3)
    for without, ours in zip(*runs.values(), strict=True):
        assert ours.conversations == without.conversations
    for title, unit, field in (("time", "s", "seconds"), ("computed", "tokens", "computed_tokens")):
        samples = {name: [getattr(row, field) for row in rows] for name, rows in runs.items()}
        print_ratios(f"Overloaded, {title}", unit, samples)
