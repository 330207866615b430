"""Four replicas behind a round-robin balancer: one cache on tmpfs, beside private pools."""

import os
import random
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from torch_cpu_platform.tiny_models import write_models

from tests.engine.harness import Answer, Engine, prompt, transfer_config

from .engines import engine_process
from .limits import MIB, rate
from .report import compare, print_ratios
from .tiers import named, written

_REPLICAS, _CHATS, _TURNS = 4, 64, 800
_ALL_RAM, _SMALL_POOL, _DEVICE = 128 * MIB, 2 * MIB, 5 * MIB
_LOAD_BYTES = 512 * MIB


def _turn(running: Engine, tokens: list[int]) -> Answer:
    answer = running.ask(tokens)
    # An in-process engine stops with its last request. A server would go on until its writes end.
    core = running.llm.llm_engine.engine_core.engine_core
    while core.scheduler.has_requests():
        core.step()
    return answer


def _chat(replicas: Sequence[Callable[..., Any]]) -> float:
    """After each turn, one chat in eight gives way to a new one."""
    rng, system, hit, asked = random.Random(0), prompt(128, "system"), 0, 0
    chats = [system] * _CHATS
    for number, call in zip(range(_TURNS), cycle(replicas)):
        chat = rng.randrange(_CHATS)
        tokens = chats[chat] + prompt(rng.randint(60, 360), number)
        answer = call(_turn, tokens)
        hit, asked = hit + answer.cached, asked + len(tokens)
        ends = rng.random() < 1 / 8 or len(tokens) > 1600
        chats[chat] = system if ends else tokens + answer.tokens
    return 100 * hit / asked


def _hits(model: Path, replicas: int, **settings: Any) -> list[float]:
    started = partial(
        engine_process, model, transfer_config(**settings), kv_cache_memory_bytes=_DEVICE
    )
    with ExitStack() as stack:
        return [_chat([stack.enter_context(started()) for _ in range(replicas)])]


def _memcpy(source: np.ndarray, target: np.ndarray, threads: int) -> float:
    parts = np.array_split(target, threads), np.array_split(source, threads)
    with ThreadPoolExecutor(threads) as pool:
        return rate(len(source), lambda: list(pool.map(np.copyto, *parts)))


def _compare_loads() -> None:
    source, threads = np.ones(_LOAD_BYTES, np.uint8), min(len(os.sched_getaffinity(0)), 8)
    for chunk_bytes in (64 << 10, 2 * MIB):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
            tier = {"type": "fs", "root_dir": shared, "max_bytes": 2 * _LOAD_BYTES}
            with closing(written(tier, chunk_bytes, _LOAD_BYTES)) as ours:
                contenders = {
                    f"memcpy, {threads} threads": partial(_memcpy, source, ours.pool, threads),
                    "memcpy, one thread": partial(_memcpy, source, ours.pool, 1),
                    "fs on tmpfs": ours.read,
                }
                compare(f"Into the pool, {named(chunk_bytes)}", "GB/s", contenders, rounds=9)


def run(folder: Path) -> None:
    _compare_loads()
    write_models(folder)
    hits = partial(_hits, folder / "full")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        tier = {"type": "fs", "root_dir": shared, "max_bytes": _ALL_RAM - _REPLICAS * _SMALL_POOL}
        samples = {
            "one engine with all the RAM": hits(1, cpu_bytes_to_use=_ALL_RAM),
            "four private pools": hits(_REPLICAS, cpu_bytes_to_use=_ALL_RAM // _REPLICAS),
            "four small pools and tmpfs": hits(
                _REPLICAS, cpu_bytes_to_use=_SMALL_POOL, secondary_tiers=[tier]
            ),
        }
    print_ratios(f"Prompt tokens that hit, with {_ALL_RAM // MIB} MiB in all", "%", samples)
