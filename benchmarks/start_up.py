"""Seconds from the start of a process to its first answer, with a pool of 8 GiB."""

import time
from functools import partial
from pathlib import Path
from typing import Any

from tests.engine.harness import Engine, prompt, transfer_config

from .engines import engine_process, one_layer_model
from .report import print_ratios, take_turns


def first_answer(engine: Engine) -> None:
    engine.ask(prompt(100, 0), 2)


def is_first_stored(engine: Engine) -> bool:
    engine.wipe_device()
    return engine.ask(prompt(100, 0), 2).cached == 96


def _start(model: Path, config: Any) -> float:
    started = time.perf_counter()
    with engine_process(model, config) as call:
        call(first_answer)
        seconds = time.perf_counter() - started
        if config and not config["kv_connector_extra_config"]["async_init"]:
            assert call(is_first_stored), "only async_init serves before it stores"
    return seconds


def run(folder: Path) -> None:
    configs = {
        "no connector": False,
        "ours": transfer_config(cpu_bytes_to_use="8GiB", async_init=False),
        "ours, async_init": transfer_config(cpu_bytes_to_use="8GiB", async_init=True),
    }
    model = one_layer_model(folder)
    contenders = {name: partial(_start, model, config) for name, config in configs.items()}
    print_ratios("Start-up, to the first answer", "s", take_turns(contenders, 3))
