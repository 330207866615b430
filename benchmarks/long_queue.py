"""The scheduler's time when a large batch waits, and each request must ask a disk first."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from tests.engine.harness import Engine, prompt, transfer_config

from .engines import built_in, engine_process, one_layer_model
from .hooks import meter_of
from .report import print_ratios, take_turns

_BATCHES = (250, 2000)
_PROMPT = 512
_ROWS = (("each request", "µs"), ("the longest step", "ms"), ("lookups for each request", ""))


def serve(engine: Engine, requests: int, seed: int) -> tuple[float, float, float]:
    """Returns a figure for each of `_ROWS`."""
    meter = meter_of(engine)
    prompts = [prompt(_PROMPT, (requests, seed, n)) for n in range(requests)]
    meter.clear()
    engine.ask_all(prompts, 1)
    longest = max(meter.by_step.values())
    lookups = meter.calls["get_num_new_matched_tokens"]
    return meter.totals["scheduler"] / requests, longest / 1000, lookups / requests


def _round(call: Callable[..., Any], requests: int, seeds: Iterator[int]) -> Any:
    return call(serve, requests, next(seeds))


def run(folder: Path) -> None:
    model = one_layer_model(folder)
    with ExitStack() as stack:
        engines = {}
        for name, config_of in {"vLLM": built_in, "ours": transfer_config}.items():
            disk = {"type": "fs", "root_dir": str(folder / name)}
            config = config_of(cpu_bytes_to_use=64 << 20, secondary_tiers=[disk])
            engines[name] = stack.enter_context(engine_process(model, config))
        for requests in _BATCHES:
            rounds = {n: partial(_round, call, requests, count()) for n, call in engines.items()}
            runs = take_turns(rounds, 1 + 3)
            for column, (title, unit) in enumerate(_ROWS):
                samples = {name: [row[column] for row in rows[1:]] for name, rows in runs.items()}
                print_ratios(f"Scheduler, {requests} waiting, {title}", unit, samples)
