"""CPU time in a connector's scheduler half, on real models' KV groups, beside vLLM's connector."""

from .scheduler import EAGER, OURS, SchedulerOnly, disk  # isort: skip

import gc
import random
from collections.abc import Callable
from functools import partial
from itertools import count, islice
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
_DENSE, _HYBRID = _MODELS["Llama-3.1-8B"], _MODELS["gpt-oss-120b"]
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
        self.drain()
        return self.meter.totals["scheduler"]

    def drain(self) -> None:
        while self.engine.scheduler.has_requests():
            self.engine.now += 0.01
            self.engine.step()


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


def _full_cache(recipe: Recipe, connector: str) -> Callable[[], float]:
    """400 chats take turns, on a device and a RAM that hold about a third of them."""
    timed, rng = _Timed(recipe, connector, 200_000, 400_000), random.Random(0)
    chats = [(next(_chats), 0) for _ in range(400)]

    def turn() -> float:
        chat, tokens = chats[place := rng.randrange(len(chats))]
        tokens += rng.randint(200, 1500)
        chats[place] = (next(_chats), 0) if rng.random() < 0.2 else (chat, tokens)
        return timed.serve([chat], tokens, 1)

    def take(number: int) -> float:
        return sum(turn() for _ in range(number)) / number

    take(1500)
    return partial(take, 100)


def _forking_turns(earlier: int) -> Callable[[], float]:
    """Each turn adds 32 tokens, and drops the last 32 of the one before."""
    timed, turns = _Timed(_DENSE, OURS, 1_000_000, 8_000_000), count(1)

    def hash_of(kept: int, tokens: int) -> bytes:
        return _hash_of(0 if tokens <= kept else kept, tokens)

    def take(number: int) -> float:
        timed.meter.clear()
        for turn in islice(turns, number):
            timed.engine.add(32 * turn + 33, partial(hash_of, 32 * turn))
            timed.drain()
        return timed.meter.totals["scheduler"] / number

    take(earlier)
    return partial(take, 10)


def _longest_step(waiting: int) -> float:
    """A batch arrives at once, and each of its requests must ask a disk."""
    timed = _Timed(_DENSE, OURS, 1_000_000, 8_000_000, **disk())
    gc.freeze()  # As vLLM does once it has started.
    for chat in islice(_chats, waiting):
        timed.engine.add(256, partial(_hash_of, chat))
    steps = []
    for _ in range(20):
        timed.meter.clear()
        timed.engine.step()
        steps.append(timed.meter.totals["scheduler"])
    return max(steps) / 1000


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
    for title, work in (
        ("each decode step", _decoding),
        ("a late turn of a chat", _late_turns),
        ("a turn on a full cache", _full_cache),
    ):
        for name, recipe in _MODELS.items():
            contenders = {"vLLM": work(recipe, EAGER), "ours": work(recipe, OURS)}
            compare(f"{name}, {title}", "µs", contenders, rounds=3)
    turns = {f"turn {n}": _forking_turns(n) for n in (120, 1200)}
    compare("Llama-3.1-8B, a chat that forks at every turn", "µs", turns)
    queues = {f"{n} waiting": partial(_longest_step, n) for n in (2000, 20_000)}
    compare("Llama-3.1-8B, the longest step", "ms", queues, rounds=3)
    compare("gpt-oss-120b, a request", "µs", {f"{n} quotas": _tenants(n) for n in (0, 1000)})


if __name__ == "__main__":
    main()
