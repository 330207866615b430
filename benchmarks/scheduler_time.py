"""CPU time in a connector's scheduler half, on real models' KV groups, beside vLLM's connector."""

from .scheduler import EAGER, OURS, SchedulerOnly  # isort: skip

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

from tests.layouts.cases import Recipe

from .meter import Meter
from .report import compare

_MODELS = {
    "Llama-3.1-8B": Recipe("llama-3.1-8b", block_size=16),
    "gpt-oss-120b": Recipe("gpt-oss-120b", block_size=16),
    "Gemma-3-27B": Recipe("gemma-3-27b", block_size=16),
    "Qwen3.5-27B": Recipe("qwen3.5-27b"),
}
_HYBRID = _MODELS["gpt-oss-120b"]
_REQUESTS, _ANSWER = 64, 1024
_TURN, _EARLIER_TURNS = 256, 200
_chats = count()


class _Timed:
    def __init__(self, recipe: Recipe, connector: str, device: int, ram: int, **settings: Any):
        self.engine = SchedulerOnly(recipe, connector, device, ram, _REQUESTS, **settings)
        self.meter = Meter({"scheduler": self.engine.scheduler.connector})

    def serve(self, chats: list[int], tokens: int, answer: int, **params: Any) -> float:
        """Returns the microseconds in the connector's hooks."""
        self.meter.clear()
        for chat in chats:
            self.engine.add(tokens, partial(_hash_of, chat), answer, **params)
        while self.engine.scheduler.has_requests():
            self.engine.now += 0.01
            self.engine.step()
        return self.meter.totals["scheduler"]


def _hash_of(chat: int, tokens: int) -> bytes:
    return b"%16d%16d" % (chat, tokens)


def _decoding(recipe: Recipe, connector: str) -> Callable[[], float]:
    timed = _Timed(recipe, connector, 1_000_000, 8_000_000)
    return lambda: timed.serve([next(_chats) for _ in range(_REQUESTS)], 8, _ANSWER) / _ANSWER


def _late_turns(recipe: Recipe, connector: str) -> Callable[[], float]:
    timed, chat, turns = _Timed(recipe, connector, 1_000_000, 8_000_000), [next(_chats)], count(1)

    def take(number: int) -> float:
        return sum(timed.serve(chat, next(turns) * _TURN, 1) for _ in range(number)) / number

    take(_EARLIER_TURNS)
    return partial(take, 10)


def _tenants(quotas: int) -> Callable[[], float]:
    """A thousand tenants take turns on a full RAM."""
    shares = {str(tenant): "64MiB" for tenant in range(quotas)}
    timed = _Timed(_HYBRID, OURS, 10_000, 2_000_000, tenant_quotas=shares, spill=False)

    def take(number: int) -> float:
        chats = [next(_chats) for _ in range(number)]
        return sum(timed.serve([c], 1000, 1, tenant=str(c % 1000)) for c in chats) / number

    take(3000)
    return partial(take, 300)


def main() -> None:
    for title, work in (("each decode step", _decoding), ("a late turn of a chat", _late_turns)):
        for name, recipe in _MODELS.items():
            contenders = {"vLLM": work(recipe, EAGER), "ours": work(recipe, OURS)}
            compare(f"{name}, {title}", "µs", contenders, rounds=3)
    compare("gpt-oss-120b, a request", "µs", {f"{n} quotas": _tenants(n) for n in (0, 1000)})


if __name__ == "__main__":
    main()
