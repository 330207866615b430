"""The loop's quick engine: vLLM's scheduler, its block pool and the connector's scheduler half."""

from ..scheduler import MODELS, SchedulerOnly, disk, plan_of, prefix_hash  # isort: skip

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from vllm_kv_offload_plugin.planner.workers import Rates

from . import gpu
from .loop import MOST_RUNNING, SCALE, Setup
from .traffic import BLOCK_TOKENS

# A hybrid's prompts keep their length, since its windows and states would not shrink with them.
_RECIPES = MODELS | {"full": MODELS["llama"]._replace(block_size=BLOCK_TOKENS // SCALE)}


class _Engine(SchedulerOnly):
    def __init__(self, setup: Setup) -> None:
        self.prompt_scale = scale = SCALE if setup.model == "full" else 1
        self._numbers = count()
        disk_rate = (setup.disk_rate or math.inf) / scale
        super().__init__(
            _RECIPES[setup.model],
            setup.connector,
            gpu.DEVICE_TOKENS // scale,
            setup.ram_tokens // scale,
            MOST_RUNNING,
            step_tokens=gpu.STEP_TOKENS // scale,
            scheduling=setup.scheduling,
            rates=Rates(setup.copy_rate / scale, disk_rate, disk_rate),
            **(disk() if setup.disk_rate else {}) | dict(setup.settings),
        )

    def submit(self, blocks: Sequence[int], tokens: int, output_tokens: int) -> Any:
        size = BLOCK_TOKENS // self.prompt_scale
        return self.add(
            tokens, partial(prefix_hash, blocks, next(self._numbers), size), output_tokens
        )


def prepare(models: Iterable[str], folder: Path) -> None:
    """Does what all runs share, before they fork."""
    for model in models:
        plan_of(_RECIPES[model])


@contextmanager
def start(setup: Setup, folder: Path) -> Iterator[_Engine]:
    yield _Engine(setup)
