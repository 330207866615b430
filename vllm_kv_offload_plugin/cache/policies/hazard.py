"""Evicts the tail with the fewest expected hits for its space and time, and declines worse ones.

It learns from all requests, cached or not, so its own evictions don't bias what it learns. An age
runs from an answer to the next arrival, since KV is not its to evict while a request waits or runs.
"""

from collections.abc import Iterator, Sequence
from itertools import groupby
from math import log2

from msgspec import Struct

from ..context import ReqContext
from ..prefixes.tree import Run
from .base import Policy
from .candidates import Candidates
from .silence import Silence
from .survival import DUE_AT_S, FEATURE_VALUES, FEATURES, SpellKind, SurvivalModel

_HISTORY_FACTOR = 16
_REFIT_INTERVAL = 256
_GAP_UNIT_S = 0.25
_GAP_SMOOTHING = 0.3


class _Spell(Struct, gc=False, eq=False):
    """A stretch of chunks since its last use. It may span several runs."""

    traits: bytes
    """Not a tuple: the garbage collector visits each once, and may save them all up for one go."""
    opened_at: float
    number: int
    start: int
    end: int
    request: int
    mean_gap: float
    pace: float = 1.0
    """The model's seconds in each real one. See `expected`."""


class _Note(Struct, gc=False, eq=False):
    spell: _Spell
    birth_turn: int
    """The turn of the request that introduced these chunks."""


class _ByValue(Policy):
    """Ranks candidates by a model."""

    def __init__(self, model: SurvivalModel) -> None:
        super().__init__(0, 0)
        self._model = model
        self._candidates = Candidates(model)
        self._by_spell: dict[_Spell, Run] = {}

    def add_candidate(self, run: Run) -> None:
        if run.note is None:  # Read from a tier for a request that never ran.
            self._candidates.put(run, bytes(1 + FEATURES), 0.0, 1.0, 0.0)
            return
        spell = run.note.spell
        self._by_spell[spell] = run
        self._candidates.put(run, spell.traits, spell.opened_at, spell.pace, _weight(run))

    def remove_candidate(self, run: Run) -> None:
        self._candidates.discard(run)
        if run.note and self._by_spell.get(run.note.spell) is run:
            del self._by_spell[run.note.spell]

    def _spell_changed(self, spell: _Spell) -> None:
        if run := self._by_spell.get(spell):
            self.add_candidate(run)

    def victim(self, accounts: Sequence[int], newcomer: Run | None, now: float) -> Run | None:
        lowest = self._candidates.lowest(accounts, now)
        if lowest is None:
            return None
        victim, value = lowest
        if newcomer is not None and newcomer.note and self._model.is_fitted:
            return None if self.value(newcomer, now) < value else victim
        return victim

    def value(self, run: Run, now: float) -> float:
        if run.note is None:
            return 0.0
        spell = run.note.spell
        return self._model.value(spell.traits, (now - spell.opened_at) * spell.pace)[0] * _weight(
            run
        )


class HazardPolicy(_ByValue):
    def __init__(self, capacity_chunks: int, chunk_tokens: int) -> None:
        super().__init__(SurvivalModel())
        self.history_chunks = _HISTORY_FACTOR * capacity_chunks
        self._chunk_tokens = chunk_tokens
        self._on_device = _ByValue(self._model)
        self._requests = 0
        self._now = 0.0
        self._silence = Silence()
        self._learning_since, self._refit_at = 0, 16
        self._refit: Iterator[None] | None = None

    def observe(self, path: Sequence[Run], context: ReqContext, now: float) -> None:
        self._requests += 1
        if not path:
            return
        arrived_at = min(context.arrived_at, now)
        known = path[: next((n for n, run in enumerate(path) if run.note is None), len(path))]
        new = path[len(known) :]
        seen = known[-1].end if known else 0
        if self._silence.is_too_long(now, known[-1].note.spell.opened_at if known else None):
            self._model.start_anew()
            self._learning_since = self._refit_at = self._requests
            self._refit = None
        # A tip with several continuations is a fork, such as the end of a system prompt.
        follows_up = bool(known) and not known[-1].forks
        turn, gap, mean_gap = 0, 0.0, 0.0
        if follows_up:
            spell, birth_turn = known[-1].note.spell, known[-1].note.birth_turn
            turn, gap = birth_turn + known[-1].sightings, _log_gap(arrived_at - spell.opened_at)
            mean_gap = spell.mean_gap + (gap - spell.mean_gap) * (_GAP_SMOOTHING if turn > 1 else 1)
        turn_level = turn if turn < 4 else 2 + int(log2(turn))
        suffix_level = _size_level(context.prompt_tokens - seen * self._chunk_tokens)

        def open_spell(runs: Sequence[Run], kind: SpellKind, gap_level: int) -> _Spell:
            levels = (turn_level, suffix_level, gap_level, follows_up + int(mean_gap))
            traits = bytes([kind, *[min(level, FEATURE_VALUES - 1) for level in levels]])
            return self._open(runs, traits, now, mean_gap)

        stretches = [list(runs) for _, runs in groupby(known, lambda run: run.note.spell.request)]
        ages = [arrived_at - runs[-1].note.spell.opened_at for runs in stretches]
        self._close(known, arrived_at, now)
        for runs, age in zip(stretches, ages, strict=True):
            is_chain = follows_up and runs is stretches[-1]
            kind = SpellKind.CHAIN if is_chain else SpellKind.SHARED
            spell = open_spell(runs, kind, 1 + int(_log_gap(age)))
            for run in runs:
                run.note = _Note(spell, run.note.birth_turn)
        if new:
            kind = SpellKind.CHAIN if follows_up else SpellKind.FIRST
            note = _Note(open_spell(new, kind, follows_up + int(gap)), turn)
            for run in new:
                run.note = note

    def _open(self, runs: Sequence[Run], traits: bytes, now: float, mean_gap: float) -> _Spell:
        number = self._model.open(traits, now)
        return _Spell(traits, now, number, runs[0].start, runs[-1].end, self._requests, mean_gap)

    def _close(self, known: Sequence[Run], arrived_at: float, now: float) -> None:
        # A request may turn off inside a spell, and go on in a branch that is known too.
        for spell, seen in {run.note.spell: run.end for run in known}.items():
            share = min((seen - spell.start) / (spell.end - spell.start), 1.0)
            self._model.close(spell.number, arrived_at, share)
            if share < 1:  # The runs below the match still refer to it, as what is left.
                kind = SpellKind.LEFT_MOST if share < 0.5 else SpellKind.LEFT_TIP
                spell.traits = bytes([kind]) + spell.traits[1:]
                spell.opened_at, spell.start, spell.pace = now, seen, 1.0
                spell.number = self._model.open(spell.traits, now)
                self._spell_changed(spell)
                self._on_device._spell_changed(spell)

    def expected(self, branch: Sequence[Run], in_s: float, now: float) -> None:
        """Each such spell runs on a clock of its own, by which it is due at the same age.

        So all hints teach one curve: how near to their time they come true, and how often not.
        """
        if any(run.note is None for run in branch):
            return
        start, latest = branch[0].start, branch[-1].note.spell
        for spell in dict.fromkeys(run.note.spell for run in branch):
            if spell.start < start:
                spell.end = start
            else:
                self._model.close(spell.number, now, 0.0)
        traits, pace = bytes([SpellKind.EXPECTED]) + latest.traits[1:], DUE_AT_S / in_s
        number = self._model.open(traits, now, pace)
        spell = _Spell(
            traits, now, number, start, branch[-1].end, latest.request, latest.mean_gap, pace
        )
        for run in branch:
            run.note = _Note(spell, run.note.birth_turn)

    def answered(self, path: Sequence[Run], now: float) -> None:
        for run in path:
            if run.note and (spell := run.note.spell).opened_at < now:
                spell.opened_at = now
                self._model.restart(spell.number, now)

    def for_device(self) -> Policy:
        return self._on_device

    def may_join(self, upper: Run, lower: Run) -> bool:
        return upper.note.spell is lower.note.spell

    def extended(self, run: Run) -> None:
        assert run.parent is not None
        run.note = run.note or run.parent.note
        if run.note:
            run.note.spell.end = max(run.note.spell.end, run.end)
        elif not run.start:  # The prompt was shorter than a chunk, so `observe` saw none of it.
            traits = bytes([SpellKind.FIRST, 0, _size_level(run.prompt_tokens), 0, 0])
            run.note = _Note(self._open([run], traits, self._now, 0.0), 0)

    def forgotten(self, run: Run, now: float) -> None:
        if run.note and run.start <= run.note.spell.start:
            self._model.close(run.note.spell.number, now, 0.0)

    def step(self, now: float) -> None:
        self._now = now
        if self._refit is None and self._requests >= self._refit_at:
            # Each refit has all candidates valued again, so a large cache refits less often.
            longest = max(_REFIT_INTERVAL, len(self._candidates) // 8)
            learned = self._requests - self._learning_since
            self._refit_at = self._requests + min(longest, 16 + learned // 8)
            self._refit = self._model.refit(now)
        if is_new := self._refit is not None and next(self._refit, True):
            self._refit = None
        self._candidates.begin_step(now, is_model_new=bool(is_new))
        self._on_device._candidates.begin_step(now, is_model_new=bool(is_new))


def _size_level(tokens: int) -> int:
    return min(int(log2(1 + max(tokens, 0))), FEATURE_VALUES - 1)


def _log_gap(seconds: float) -> float:
    return log2(1 + max(seconds, 0) / _GAP_UNIT_S)


def _weight(run: Run) -> float:
    return float(run.worth * run.note.spell.pace * 2.0**run.priority)
