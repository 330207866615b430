"""The time that the connector says it has saved, against the same requests without it."""

import time
from pathlib import Path

from torch_cpu_platform.tiny_models import write_models

from tests.engine.harness import Engine, prompt, transfer_config

from .engines import engine_process
from .report import print_ratios, take_turns

_DOCUMENTS, _QUESTIONS, _TOKENS = 6, 3, 1900
_SEEDS = iter(range(1000))


def _ask(engine: Engine) -> tuple[float, float]:
    """The device holds two of the documents. Returns the seconds taken, and those said saved."""

    def saved() -> float:
        names = ("saved_prefill_seconds", "loading_seconds")
        prefill, loading = (engine.metric(f"vllm:kv_offload_{name}") for name in names)
        return prefill - loading

    seed, before, started = next(_SEEDS), saved(), time.perf_counter()
    for question in range(_QUESTIONS):
        for document in range(_DOCUMENTS):
            engine.ask(prompt(_TOKENS, (seed, document)) + prompt(40, question), 1)
    return time.perf_counter() - started, saved() - before


def run(folder: Path) -> None:
    write_models(folder)
    args = {"kv_cache_memory_bytes": 8 << 20, "max_num_batched_tokens": 512}
    with (
        engine_process(folder / "full", False, **args) as without,
        engine_process(folder / "full", transfer_config(), **args) as ours,
    ):
        runs = take_turns({"without": lambda: without(_ask), "ours": lambda: ours(_ask)}, 6)
    pairs = list(zip(runs["without"], runs["ours"], strict=True))[1:]
    samples = {
        "measured": [slow - quick for (slow, _), (quick, _) in pairs],
        "reported": [said for _, (_, said) in pairs],
    }
    print_ratios("Time saved", "s", samples)
