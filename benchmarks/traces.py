"""Hits on a trace through vLLM's own scheduler, beside both of its connectors."""

from .scheduler import EAGER, LAZY, MODELS, OURS, SchedulerOnly, disk, plan_of, prefix_hash  # isort: skip

import argparse
import multiprocessing
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from vllm_kv_offload_plugin.planner.trace import Trace, read_trace

from .hints import hints_for


class Contender(NamedTuple):
    connector: str
    settings: dict[str, Any]
    wrong_hints: float | None = None
    """The share of its hints that are wrong. None for no hints."""


# None of these should change the hits on the device and in RAM. The disk is never read.
_DISK = disk("write")
_QUOTAS = {"tenant_quotas": {"nobody": "256MiB"}}
_MANAGER = {"spec_name": "AdmitsAllSpec", "spec_module_path": "benchmarks.own_manager"}

CONTENDERS = {
    "eager": Contender(EAGER, {}),
    "second-sight": Contender(EAGER, {"store_threshold": 2}),
    "lazy": Contender(LAZY, {"lazy_offload": True}),
    "ours": Contender(OURS, {}),
    "ours-disk": Contender(OURS, _DISK),
    "ours-quotas": Contender(OURS, _QUOTAS),
    "ours-manager": Contender(OURS, _MANAGER),
    "ours-all-three": Contender(OURS, _DISK | _QUOTAS | _MANAGER),
    "ours-no-spill": Contender(OURS, {"spill": False}),
    "ours-hints": Contender(OURS, {}, 0),
    "ours-wrong-hints": Contender(OURS, {}, 1 / 3),
}


def replay(engine: SchedulerOnly, trace: Trace, queue: int, hints: Sequence[dict[str, Any]]) -> int:
    """Returns the tokens that hit. So many later requests wait while one runs."""
    requests, size = trace.requests, trace.block_tokens
    hit, unfinished = 0, engine.scheduler.get_num_unfinished_requests
    for number, (request, hint) in enumerate(zip(requests, hints, strict=True)):
        # The last token is always computed, and must not cost a block that could hit.
        tokens = max(request.tokens, len(request.blocks) * size + 1)
        engine.add(tokens, partial(prefix_hash, request.blocks, number, size), **hint)
        while unfinished() > queue * (number + 1 < len(requests)):
            engine.now = requests[number + 1 - unfinished()].seconds
            hit += engine.step()
    return hit


def ceiling(trace: Trace) -> float:
    """The hits of a cache that keeps everything, and can resume at any block."""
    blocks = [block for request in trace.requests for block in request.blocks]
    return 100 * (len(blocks) - len(set(blocks))) * trace.block_tokens / trace.prompt_tokens


def _measure(trace: Trace, device: float, cell: tuple[str, float, int, str]) -> str:
    model, ram, queue, name = cell
    connector, settings, wrong_hints = CONTENDERS[name]
    hints: list[dict[str, Any]] = [{}] * len(trace.requests)
    if wrong_hints is not None:
        hints = hints_for(trace.requests, wrong_hints)
    percent = trace.unique_blocks * trace.block_tokens / 100
    sizes = int(device * percent), int(ram * percent)
    engine = SchedulerOnly(MODELS[model], connector, *sizes, **settings)
    hit = replay(engine, trace, queue, hints)
    return f"{model:<9}{ram:>6g}%{queue:>7}  {name:<18}{100 * hit / trace.prompt_tokens:>6.2f}%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--block-tokens", type=int)
    parser.add_argument("--requests", type=int, help="replay only so many, with the same sizes")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama"])
    parser.add_argument("--device", type=float, default=1, help="in %% of the different blocks")
    parser.add_argument("--ram", nargs="+", type=float, default=[1, 2, 4], help="likewise")
    parser.add_argument("--queues", nargs="+", type=int, default=[0, 256])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[:4])
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    trace = read_trace(options.trace, options.block_tokens)
    trace = replace(trace, requests=trace.requests[: options.requests])
    for model in options.models:
        plan_of(MODELS[model])  # Before the fork, so that it is done once.
    print(f"\n{options.trace.name}: at most {ceiling(trace):.1f}% of prompt tokens can hit")
    print(f"{'model':<9}{'RAM':>7}{'queue':>7}  {'connector':<18}{'hits':>7}", flush=True)
    cells = product(options.models, options.ram, options.queues, options.only)
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        for row in pool.imap(partial(_measure, trace, options.device), cells):
            print(row, flush=True)


if __name__ == "__main__":
    main()
