"""CPU time inside all of a connector's hooks, on a real engine with attention switched off."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from typing import Any

from tests.engine.harness import Engine, prompt

from .engines import (
    BLOCK_TOKENS,
    ONE_LAYER_BLOCK_BYTES,
    both,
    engine_process,
    one_layer_model,
    switch_attention_off,
)
from .meter import Meter
from .report import print_ratios, take_turns

_LONG = 128_000
_PROMPTS_IN_RAM = 2.5
_ANSWER = 200


@cache
def meter_of(engine: Engine) -> Meter:
    from vllm.distributed.kv_transfer import get_kv_transfer_group

    switch_attention_off()
    scheduler = engine.llm.llm_engine.engine_core.engine_core.scheduler
    return Meter({"scheduler": scheduler.connector, "worker": get_kv_transfer_group()})


def _measure(engine: Engine, prompts: list[list[int]], output_tokens: int) -> dict[str, float]:
    """In microseconds, until the last store has landed."""
    meter = meter_of(engine)
    meter.clear()
    started = time.process_time()
    answers = engine.ask_all(prompts, output_tokens)
    core = engine.llm.llm_engine
    while core.engine_core.engine_core.scheduler.has_requests():
        core.step()
    process = (time.process_time() - started) * 1e6
    assert engine.llm.reset_prefix_cache()
    return dict(meter.totals) | {
        "process": process,
        "loaded": sum(answer.cached for answer in answers) / BLOCK_TOKENS,
    }


def store_and_load(engine: Engine, seed: object) -> dict[str, dict[str, float]]:
    tokens = prompt(_LONG, seed)
    store, load = _measure(engine, [tokens], 1), _measure(engine, [tokens], 1)
    assert load["loaded"] > 0.99 * _LONG / BLOCK_TOKENS, "the prompt was not stored"
    return {"store": store | {"stored": load["loaded"]}, "load": load}


def decode(engine: Engine, seed: object, requests: int) -> dict[str, float]:
    return _measure(engine, [prompt(8, (seed, n)) for n in range(requests)], _ANSWER)


def _print(samples: dict[str, list[Any]], title: str, unit: str, amount: str, each: str) -> None:
    ratios = {name: [run[amount] / run[each] for run in runs] for name, runs in samples.items()}
    print_ratios(title, unit, ratios)


def _print_step(samples: dict[str, list[Any]], step: str) -> None:
    _print(samples, f"Worker thread, {step}", "µs", "worker", "steps")
    _print(samples, f"Metadata, {step}", "B", "bytes", "steps")
    _print(samples, f"Whole process, {step}", "µs", "process", "steps")


def start(stack: ExitStack, folder: Path) -> dict[str, Callable[..., Any]]:
    model = one_layer_model(folder)
    ram = int(_PROMPTS_IN_RAM * _LONG / BLOCK_TOKENS) * ONE_LAYER_BLOCK_BYTES
    args = {"max_model_len": _LONG + 64, "kv_cache_memory_bytes": 40 << 20, "max_num_seqs": 320}
    return {
        name: stack.enter_context(engine_process(model, config, **args))
        for name, config in both(cpu_bytes_to_use=ram).items()
    }


def run(folder: Path) -> None:
    with ExitStack() as stack:
        engines = start(stack, folder)

        def turns(function: Any, rounds: int, *arguments: Any) -> dict[str, list[Any]]:
            def ask(call: Any, seeds: Any) -> Any:
                return call(function, (next(seeds), *arguments), *arguments)

            calls = {n: partial(ask, call, iter(range(99))) for n, call in engines.items()}
            return take_turns(calls, rounds)

        long_runs = {name: runs[3:] for name, runs in turns(store_and_load, 3 + 7).items()}
        stores, loads = (
            {name: [run[part] for run in runs] for name, runs in long_runs.items()}
            for part in ("store", "load")
        )
        _print(stores, "Scheduler, each block stored", "µs", "scheduler", "stored")
        _print(loads, "Scheduler, each block loaded", "µs", "scheduler", "loaded")
        steps = turns(decode, 5, 256)
        _print(steps, "Scheduler, each decode step", "µs", "scheduler", "steps")
        _print_step(stores, "each prefill step")
        _print(loads, "Worker thread, each block loaded", "µs", "worker", "loaded")
        _print_step(steps, "each decode step")
        ours = engines["ours"]
        growth = {
            f"{n} requests": lambda n=n: ours(decode, time.time(), n)["scheduler"] / n
            for n in (32, 320)
        }
        print_ratios("Scheduler, each request's whole life", "µs", take_turns(growth, 5))
