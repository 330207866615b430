"""Who sends what, and when: agents that wait for their answers, or requests at fixed times."""

import gzip
import json
import random
from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from typing import Any, NamedTuple

from . import gpu

BLOCK_TOKENS = 512
_LONGEST_PAUSE_S = 60
_START_GAP_S = 2
_LONGEST_PROMPT = 200_000


class Turn(NamedTuple):
    pause_s: float
    """Since the previous answer."""
    tokens: int
    output_tokens: int
    blocks: Sequence[int]
    """An id for each full block of the prompt. Equal ids mean equal prefixes."""


Conversation = Sequence[Turn]


class Traffic(NamedTuple):
    """Each agent begins with the conversation in its own place, and then takes one that is left."""

    starts_s: Sequence[float]
    conversations: Sequence[Conversation]


def _rows(path: Path) -> Iterator[dict[str, Any]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as lines:
        yield from map(json.loads, filter(str.strip, lines))


def _turn(row: dict[str, Any]) -> Turn:
    tokens, pause_s = row["input_length"], min(row.get("pause_s", 0), _LONGEST_PAUSE_S)
    return Turn(pause_s, tokens, row["output_length"], row["hash_ids"][: tokens // BLOCK_TOKENS])


def read_conversations(path: Path) -> Iterator[Conversation]:
    return ([_turn(turn) for turn in row["turns"]] for row in _rows(path))


def read_requests(path: Path) -> Iterator[tuple[float, Turn]]:
    return ((row["timestamp"] / 1000, _turn(row)) for row in _rows(path))


def generate_conversations() -> Iterator[Conversation]:
    """Like a coding agent's: a long prompt that grows with each turn, and is now and then cut."""
    rng, ids = random.Random(0), count()
    while True:
        tokens, blocks, turns = rng.randint(10_000, 140_000), [], []
        for _ in range(min(rng.randint(10, 70), 30)):
            if tokens > _LONGEST_PROMPT or rng.random() < 0.01:
                tokens, blocks = rng.randint(15_000, 40_000), blocks[:16]
            blocks = [*blocks, *islice(ids, tokens // BLOCK_TOKENS - len(blocks))]
            pause_s = min(rng.lognormvariate(2.6, 1.3), _LONGEST_PAUSE_S)
            output_tokens = round(rng.lognormvariate(5.6, 1.0))
            turns.append(Turn(pause_s, tokens, output_tokens, blocks))
            tokens += output_tokens + round(rng.lognormvariate(6.0, 1.4))
        yield turns


def generate_requests() -> Iterator[tuple[float, Turn]]:
    """Sixteen generated conversations at a time, whose turns come at random times."""
    rng, conversations, now = random.Random(0), generate_conversations(), 0.0
    in_progress = [list(turns) for turns in islice(conversations, 16)]
    while True:
        now += rng.expovariate(1)
        turns = rng.choice(in_progress)
        yield now, turns.pop(0)
        turns += () if turns else next(conversations)


def closed_loop(conversations: Sequence[Conversation], agents: int, seed: int | None) -> Traffic:
    """From the last to the first, or shuffled. The order decides how long the last agents take."""
    order = [*reversed(conversations)]
    if seed is not None:
        random.Random(seed).shuffle(order)
    return Traffic([n * _START_GAP_S for n in range(min(agents, len(order)))], order)


def open_loop(requests: Sequence[tuple[float, Turn]], share: float) -> Traffic:
    """Stretches their times, so that without any cache they would take this share of the GPU."""
    times, turns = zip(*requests, strict=True)
    work_s = sum(
        gpu.prefill_s(0, t.tokens) + gpu.decode_s(t.tokens, t.output_tokens) for t in turns
    )
    first = min(times)
    stretch = work_s / share / (max(times) - first or 1)
    return Traffic([(at - first) * stretch for at in times], [[turn] for turn in turns])


def without_repeats(traffic: Traffic) -> Traffic:
    ids = count()
    conversations = [
        [turn._replace(blocks=list(islice(ids, len(turn.blocks)))) for turn in turns]
        for turns in traffic.conversations
    ]
    return traffic._replace(conversations=conversations)
