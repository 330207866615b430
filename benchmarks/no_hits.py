"""Throughput on distinct prompts with a real model, against no connector."""

import time
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path

from tests.engine.harness import Engine, prompt, transfer_config

from .engines import engine_process
from .report import print_ratios, take_turns

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REQUESTS, _PROMPT, _ANSWER = 4, 128, 8
_WARM_UP, _ROUNDS = 2, 20


def serve(engine: Engine, seed: int) -> tuple[float, float]:
    """Tokens a second, and the whole process's CPU milliseconds for each."""
    prompts = [prompt(_PROMPT, (seed, n)) for n in range(_REQUESTS)]
    wall, cpu = time.perf_counter(), time.process_time()
    answers = engine.ask_all(prompts, _ANSWER)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    assert not any(answer.cached for answer in answers)
    tokens = _REQUESTS * (_PROMPT + _ANSWER)
    return tokens / wall, 1000 * cpu / tokens


def run(folder: Path) -> None:
    # RAM fills during the warm-up. With LRU it never declines, so every block is copied.
    configs = {
        "no connector": False,
        "ours": transfer_config(cpu_bytes_to_use="48MiB", eviction_policy="lru"),
    }
    with ExitStack() as stack:
        contenders = {}
        for name, config in configs.items():
            call = stack.enter_context(
                engine_process(_MODEL, config, kv_cache_memory_bytes=1 << 27)
            )
            contenders[name] = partial(lambda call, seeds: call(serve, next(seeds)), call, count())
        runs = take_turns(contenders, _WARM_UP + _ROUNDS)
    for column, (title, unit) in enumerate(
        [("No hits, throughput", "tokens/s"), ("No hits, whole process for each token", "ms")]
    ):
        samples = {name: [row[column] for row in rows[_WARM_UP:]] for name, rows in runs.items()}
        print_ratios(title, unit, samples)
