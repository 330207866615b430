"""Runs traffic through an engine, and moves the clock by what each step would cost on the GPU."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from . import gpu
from .traffic import BLOCK_TOKENS, Conversation, Traffic, Turn

SCALE = 16
"""A decoded token stands for so many, and so does a prompt's, unless the engine says otherwise."""
MOST_RUNNING = 256
# While no request can run, steps come ever more slowly, so that a long wait is cheap to model.
_EMPTY_STEP_S, _LONGEST_EMPTY_STEP_S = 0.002, 0.1
_STUCK_AFTER_S = 1000


class Setup(NamedTuple):
    """One engine's start. Sizes are in the real model's tokens, and rates in those a second."""

    model: str
    connector: str | None
    settings: Mapping[str, Any]
    scheduling: Mapping[str, Any]
    ram_tokens: int
    copy_rate: float
    disk_rate: float | None
    """Of reads, and of writes. None for no disk."""


class Engine(Protocol):
    scheduler: Any
    workers: Any
    """Its `TimedWorkers`."""
    now: float
    prompt_scale: int

    def submit(self, blocks: Sequence[int], tokens: int, output_tokens: int) -> Any:
        """Counts are of its own tokens. Returns the scheduler's `Request`."""

    def step(self, forward_s: Callable[[Any], float]) -> object:
        """Between its scheduling and its results, `now` moves on by the step's time."""


class Result(NamedTuple):
    turns_an_hour: float
    hit_percent: float
    median_wait_s: float
    p99_wait_s: float
    longest_wait_s: float
    busy_percent: float
    """The share of the time in which the GPU had tokens to compute."""


@dataclass(slots=True)
class _Sent:
    request: Any
    at: float
    later_turns: Iterator[Turn]
    hit: int | None = None
    has_answered: bool = False


class Loop:
    def __init__(self, engine: Engine, traffic: Traffic) -> None:
        self._engine = engine
        self._left = deque(traffic.conversations)
        self._due: list[tuple[float, int, Turn, Iterator[Turn]]] = []
        self._order = count()
        self._sent: dict[str, _Sent] = {}
        self._in_step: list[_Sent] = []
        self._waits: list[float] = []
        self._hit_tokens = self._prompt_tokens = 0
        self._busy_s = self._last_answer_at = 0.0
        for at in traffic.starts_s:
            self._begin(self._left.popleft(), at)

    def run(self) -> Result:
        engine, empty_s, worked_at = self._engine, _EMPTY_STEP_S, 0.0
        while self._sent or self._due:
            if not engine.scheduler.has_requests():
                engine.now = max(engine.now, self._due[0][0])
            if not self._sent:
                worked_at = engine.now
            self._send_due()
            job_end = engine.workers.next_end
            engine.step(self._forward_s)
            if self._in_step:
                self._take_answers()
                worked_at = engine.now
            if self._in_step or job_end <= engine.now:
                empty_s = _EMPTY_STEP_S
                continue
            if engine.now - worked_at > _STUCK_AFTER_S:
                raise RuntimeError(f"{len(self._sent)} requests wait, and none has run for long.")
            next_event = min(engine.workers.next_end, self._due[0][0] if self._due else math.inf)
            engine.now = max(engine.now, min(next_event, engine.now + empty_s - _EMPTY_STEP_S))
            empty_s = min(2 * empty_s, _LONGEST_EMPTY_STEP_S)
        return Result(
            3600 * len(self._waits) / self._last_answer_at,
            100 * self._hit_tokens / self._prompt_tokens,
            *map(float, np.percentile(self._waits, [50, 99, 100])),
            100 * self._busy_s / self._last_answer_at,
        )

    def _begin(self, conversation: Conversation, at: float) -> None:
        turns = iter(conversation)
        heappush(self._due, (at, next(self._order), next(turns), turns))

    def _send_due(self) -> None:
        engine, scale = self._engine, self._engine.prompt_scale
        while self._due and self._due[0][0] <= engine.now:
            at, _, turn, later_turns = heappop(self._due)
            # The last token is always computed, and must not cost a block that could hit.
            tokens = max(turn.tokens // scale, len(turn.blocks) * BLOCK_TOKENS // scale + 1)
            request = engine.submit(turn.blocks, tokens, max(round(turn.output_tokens / SCALE), 1))
            self._sent[request.request_id] = _Sent(request, at, later_turns)

    def _forward_s(self, step: Any) -> float:
        scale, seconds, steps = self._engine.prompt_scale, 0.0, 1
        self._in_step = [self._sent[name] for name in step.num_scheduled_tokens]
        if not self._in_step:
            return _EMPTY_STEP_S
        for sent, tokens in zip(self._in_step, step.num_scheduled_tokens.values(), strict=True):
            before = sent.request.num_computed_tokens - tokens  # vLLM has counted this step's.
            if sent.hit is None:
                sent.hit = before
            if tokens == 1 and sent.has_answered:
                seconds, steps = seconds + gpu.decode_s(before * scale, SCALE), SCALE
            else:
                seconds += gpu.prefill_s(before * scale, tokens * scale)
        seconds += steps * gpu.STEP_S
        self._busy_s += seconds
        return seconds

    def _take_answers(self) -> None:
        now = self._engine.now
        for sent in self._in_step:
            request = sent.request
            if request.num_output_tokens and not sent.has_answered:
                sent.has_answered = True
                self._waits.append(now - sent.at)
                self._hit_tokens += sent.hit or 0
                self._prompt_tokens += request.num_prompt_tokens
            if not request.is_finished():
                continue
            del self._sent[request.request_id]
            self._last_answer_at = now
            if turn := next(sent.later_turns, None):
                heappush(self._due, (now + turn.pause_s, next(self._order), turn, sent.later_turns))
            elif self._left:
                self._begin(self._left.popleft(), now)
