"""Keeps the prefix tree within its bounds: residency, eviction and history."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

from ..frames import FramePool
from ..groups import KVLayout
from ..keys import Keys
from ..lookup import attention_end, longest_expected, with_attention
from ..policies.base import Policy
from ..policies.lru import LruPolicy
from .accounts import Account, Accounts
from .dead_ends import dead_ends
from .ranking import Ranking
from .superseded import Superseded
from .tree import HIT, LOOSE, MISS, Run, RunBlocks, Units
from .victims import DeviceVictims, Victims
from .worth import Worth

_LOOSE_AS_HIT = bytes.maketrans(bytes([LOOSE]), bytes([HIT]))
# Bounds the history of short requests, whose tables would otherwise pause the engine as they grow.
_MOST_FORGETTABLE_RUNS = 32_000

OnRemoval = Callable[[int, Keys], None]
"""Gets a group, and the keys of chunks whose last block it has lost."""


class Index:
    """The tree and its policy. A reset replaces the whole index."""

    def __init__(
        self,
        layout: KVLayout,
        units: tuple[Units, ...],
        pool: FramePool,
        policy: Policy,
        accounts: Accounts,
        history_chunks: int,
        on_removal: OnRemoval | None,
    ) -> None:
        self.root = Run(None, 0, bytearray(), 0)
        self.policy = policy
        self.victims = Victims(policy)
        frames = [own.chunk_blocks * own.block_frames for own in units]
        self.worth = Worth(layout, frames)
        on_device = policy.for_device() or LruPolicy(0, layout.chunk_tokens)
        self.device_victims = DeviceVictims(on_device, self.worth)
        self.superseded = Superseded(layout)
        self.unspilled_dead_ends: list[Run] = []
        self.trusts_device = False
        """Whether RAM's copy of an unspilled run counts as a duplicate."""
        self.accounts = accounts
        self.now = 0.0
        self.known_chunks = 0
        self.resident_chunks = 0
        self.leased_chunks = 0
        """The resident ones that are kept from eviction."""
        self.awaited_chunks = 0
        self.has_evicted = False
        self.evicted_chunks = [0, 0]
        """Two counts: chunks that only one request ever contained, and chunks that were reused."""
        self._layout = layout
        self._units = units
        self._pool = pool
        self.history_chunks = max(history_chunks, policy.history_chunks)
        self._most_forgettable = max(history_chunks // 2, _MOST_FORGETTABLE_RUNS)
        self._on_removal = on_removal
        self._forgettable = Ranking()
        self._found: tuple[Keys, int, tuple[Run, int]] | None = None
        """The latest answer of `find`, until a run gains or loses keys."""
        self.uses = 0
        self._sparse_groups = [g.index for g in layout.groups if g.is_sparse]
        self._dense_groups = [g.index for g in layout.groups if not g.is_sparse]
        self._chunk_frames = sum(frames)

    def __del__(self) -> None:
        runs = [self.root, *self.root.descendants()]
        for run in runs:
            run.children.clear()
            run.note = run.unspilled = None
        while runs:  # Leaves first, or freeing a deep branch would recurse along it.
            runs.pop().parent = None

    def remove(self, run: Run, group: int, state: int, start: int, stop: int) -> None:
        """Turn the blocks of a held that are in `state` into misses, and free their frames."""
        held = run.groups[group]
        for first, end in held.spans(state, start, stop):
            self._pool.free(held.frames_of(first, end))
            held.mark(MISS, first, end)
            self._announce_removal(run, group, first, end)

    def drop(self, run: Run) -> None:
        """Remove all that can be loaded of a run, in use or not."""
        for group, held in enumerate(run.groups):
            for state in (HIT, LOOSE):
                self.remove(run, group, state, 0, len(held.states))
        self.trim(run)

    def announce_removal_of_all(self) -> None:
        for run in self.root.descendants() if self._on_removal else ():
            for group, held in enumerate(run.groups):
                for state in (HIT, LOOSE):
                    for first, end in held.spans(state, 0, len(held.states)):
                        self._announce_removal(run, group, first, end)

    def _announce_removal(self, run: Run, group: int, first: int, end: int) -> None:
        if self._on_removal:
            size = self._units[group].chunk_blocks
            chunks = run.start + first // size, run.start + end // size
            self._on_removal(group, run.keys_between(*chunks))

    def answers(self, run: Run, group: int) -> bytes:
        """An `Answer` for each of the group's resident blocks from the root to `run`."""
        states = b"".join([r.groups[group].states for r in run.path() if r.resident])
        return states.translate(_LOOSE_AS_HIT)

    def all_answers(self, run: Run) -> list[bytes]:
        return [self.answers(run, group.index) for group in self._layout.groups]

    def resumable_end(self, run: Run) -> int:
        """The last chunk boundary on the way to `run` that a request could resume from.

        Windows and states count if their attention KV has yet to be spilled.
        """
        layout, answers, unspilled = self._layout, self.all_answers(run), run
        if not self._sparse_groups:
            return attention_end(layout, answers)
        while unspilled.parent and not unspilled.unspilled:
            unspilled = unspilled.parent
        if unspilled.end:
            answers = with_attention(layout, answers, unspilled.end)
        tokens = longest_expected(layout, answers, 0, run.end * layout.chunk_tokens)
        return tokens // layout.chunk_tokens

    def find(self, keys: Keys) -> tuple[Run, int]:
        """The last run that `keys` enter, and the chunks known. Many ask this about one request."""
        found = self._found
        if found is None or found[0] is not keys or found[1] != keys.count:
            found = self._found = keys, keys.count, self.root.follow(keys, keys.count)
        return found[2]

    def reach(self, tip: Run, keys: Keys, stop: int) -> Run:
        """Follow `keys` on from `tip`, and return a run that ends at chunk `stop`."""
        run, known = tip.follow(keys, stop)
        if known < run.end or known < stop:
            self._found = None
        if known < run.end:
            lower, run = run, run.split(known)
            self.rank(lower)
            if not lower.resident:
                self.superseded.discard(lower)
        if known < stop:
            parent, run = run, run.add_child(keys, stop)
            self.known_chunks += stop - known
            self._forgettable.discard(parent)
        return run

    def enter(self, tip: Run, keys: Keys, stop: int, is_running: bool, author: bytes) -> Run:
        """Extend a used path from `tip` to chunk `stop` of `keys`, and return its new tip."""
        run = self.reach(tip, keys, stop)
        entered: Run | None = run
        while entered is not None and entered is not tip:
            entered.users += 1
            entered.author = author
            entered.running += is_running
            if entered.users == 1:
                self.leased_chunks += entered.resident
            if entered.users == entered.idle_users + 1 or entered.unspilled:
                self.rank(entered)
            entered = entered.parent
        return run

    def set_running(self, path: Sequence[Run], is_running: bool) -> None:
        """One lease's request has got its device blocks, or given them up."""
        self.uses += not is_running
        for run in path:
            run.running += 1 if is_running else -1
            if run.unspilled and not run.unspilled_children:
                run.last_used = run.last_used if is_running else self.uses
                self.device_victims.update(run)

    def set_idle(self, tip: Run, is_idle: bool) -> None:
        """One lease of this path stops keeping it from eviction, or does so again."""
        for run in tip.path():
            run.idle_users += 1 if is_idle else -1
            if run.resident and not run.resident_children:
                self.rank(run)

    def lengthen(self, run: Run, keys: Keys, stop: int) -> None:
        """Add chunks to a run that has no children."""
        self._found = None
        run.keys += keys.between(run.end, stop)
        self.known_chunks += stop - run.end
        run.length = stop - run.start

    def join_runs(self, path: Sequence[Run], fewest_sightings: int) -> None:
        """Make one run of a conversation's earlier turns, so that a late turn costs no more."""
        for run in dead_ends(path):
            if run.unspilled:
                self.unspilled_dead_ends.append(run)
            else:
                self._cut_off(run)
        for upper, lower in pairwise(path):
            if lower.sightings < fewest_sightings:
                return
            if _is_one_stretch(upper, lower) and self.policy.may_join(upper, lower):
                self.superseded.joined(upper, lower)
                lower.absorb_parent()
                self._found = None

    def _cut_off(self, run: Run) -> None:
        if run.resident:
            self._shrink(run, 0)
        self._forget(run, 0)

    def leave(self, tip: Run, stored_end: int, is_use: bool) -> None:
        """End one lease of a path, and drop what no request could resume from."""
        self.uses += is_use
        path = tip.path()
        for run in path:
            run.users -= 1
            if is_use:
                run.last_used = self.uses
            if run.stored_end < stored_end:
                run.stored_end = stored_end
            self.leased_chunks -= 0 if run.users else run.resident
            if not run.users and run.resident:
                for group in self._sparse_groups:
                    if LOOSE in (states := run.groups[group].states):
                        self.remove(run, group, LOOSE, 0, len(states))
        if not _is_candidate(tip):  # Otherwise trimming ranks it.
            self.rank(tip)
        self.trim(tip)
        self.forget()

    def _drop_superseded(self, accounts: Sequence[int]) -> bool:
        if (found := self.superseded.take(accounts)) is None:
            return False
        run, outdated = found
        if not run.users:
            for group, stop in outdated:
                self.remove(run, group, HIT, 0, stop)
            self.trim(run)
        return True

    def make_resident(self, tip: Run, stop: int, account: Account) -> None:
        """Make the chunks below `stop` on a used path resident, as misses."""
        run = tip
        while run.parent is not None and run.resident < run.length:
            gained = min(stop - run.start, run.length) - run.resident
            if gained > 0:
                if not run.resident:
                    run.groups = tuple([RunBlocks(units, account) for units in self._units])
                    self.device_victims.update(run)  # Policies keep their candidates by account.
                    run.account = account.number
                    run.parent.resident_children += 1
                for held in run.groups:
                    held.grow(gained)
                self._resize(run, gained)
            run = run.parent

    def evict(
        self, frames: int, account: Account, newcomer: Run | None, is_judged: bool = True
    ) -> None:
        """Evict until `frames` are free, or the policy declines `newcomer` or offers no more."""
        while (lacking := frames - self._pool.free_count) > 0:
            payers, is_entitled = [account.number], False
            if len(self.accounts.all) > 1:
                is_entitled = account.used + frames <= account.share
                payers = self.accounts.borrowers + payers * (not is_entitled)
            if self.superseded.points and self._drop_superseded(payers):
                continue
            victim = self.victims.choose(
                payers, None if is_entitled else newcomer, self.now, is_judged
            )
            if victim is None:
                break
            is_loss = not self.victims.is_duplicate(victim)
            if self._sparse_groups and not is_loss:
                self._drop_attention(victim)
                continue
            chunks = -(-lacking // self._chunk_frames)
            if is_loss and (payer := self.accounts.all[victim.account]) is not account:
                chunks = min(chunks, (payer.used - payer.share) // self._chunk_frames)
            before = self.resident_chunks
            self._shrink(victim, max(victim.resident - chunks, 0))
            if self._sparse_groups:
                self.trim(victim)
            self.evicted_chunks[victim.sightings > 1] += (before - self.resident_chunks) * is_loss
            self.has_evicted |= is_loss
        self.forget()

    def _is_on_device(self, run: Run) -> bool:
        return bool(run.idle_users or (self.trusts_device and run.unspilled))

    def _duplicated(self, run: Run) -> Iterator[Run]:
        """The runs of a hybrid's unshared branch whose attention KV the device has too."""
        # The device may lack the window or state to resume from, so a waiting request keeps all.
        while self._is_on_device(run) and run.users == run.idle_users and not run.waiters:
            if any(HIT in run.groups[group].states for group in self._dense_groups):
                yield run
            if run.parent is None or run.parent.resident_children > 1:
                return
            run = run.parent

    def _drop_attention(self, tip: Run) -> None:
        """Windows and states stay, since the device's may be gone by the time of the spill."""
        for run in self._duplicated(tip):
            for group in self._dense_groups:
                self.remove(run, group, HIT, 0, len(run.groups[group].states))
        self.rank(tip)

    def trim(self, run: Run) -> None:
        """Cut an unused branch back to its last resume point, and rank what is left."""
        while run.parent and not run.resident:
            run = run.parent
        end = None
        while run.parent and _is_candidate(run):
            if not run.users:
                end = self.resumable_end(run) if end is None else end
                if end < run.start + run.resident:
                    self._shrink(run, max(end - run.start, 0))
            if run.resident:
                self.rank(run)
                break
            run = run.parent

    def _shrink(self, run: Run, resident: int) -> None:
        assert run.parent is not None
        for group, held in enumerate(run.groups):
            self.remove(run, group, HIT, resident * held.units.chunk_blocks, len(held.states))
            if resident:
                held.cut(resident)
        was_whole = run.resident == run.length
        self._resize(run, resident - run.resident)
        if not resident:
            run.groups = ()
            self.superseded.discard(run)
            run.parent.resident_children -= 1
            if run.parent is not self.root:
                self.rank(run.parent)
        if was_whole or not resident:
            self.rank(run)

    def _resize(self, run: Run, chunks: int) -> None:
        run.resident += chunks
        self.resident_chunks += chunks
        self.leased_chunks += chunks if run.users else 0
        self.policy.resized(run, chunks)

    def rank(self, run: Run) -> None:
        """Bring up to date whether `run` may be evicted, and whether it may be forgotten."""
        is_candidate, is_duplicate = _is_candidate(run), self._is_on_device(run)
        if is_candidate:
            run.worth = self.worth.of_branch(run)
        if self._sparse_groups:
            is_duplicate = is_candidate and is_duplicate and any(self._duplicated(run))
        if is_candidate and (is_duplicate or not run.users):
            self.victims.offer(run, is_duplicate)
        else:
            self.victims.discard(run)
        self.device_victims.update(run)
        if run.users or run.children or run.resident == run.length or run.waiters or run.unspilled:
            self._forgettable.discard(run)
        else:
            self._forgettable.add(run, run.last_used)

    def forget(self) -> None:
        while run := self._forgettable.lowest():
            history = self.known_chunks - self.resident_chunks - self.awaited_chunks
            excess = history - self.history_chunks
            if len(self._forgettable) > self._most_forgettable:
                excess = run.length
            if excess <= 0:
                return
            self._forget(run, max(run.length - excess, run.resident))

    def _forget(self, run: Run, length: int) -> None:
        """All of a run without children but its first `length` chunks."""
        assert run.parent is not None
        self._found = None
        self.known_chunks -= run.length - length
        if not length:
            del run.parent.children[run.first_key]
            self.policy.forgotten(run, self.now)
            run.note = None
            self.rank(run.parent)
        del run.keys[length * len(run.keys) // run.length :]
        run.length = length
        if length == run.resident:
            self._forgettable.discard(run)


def _is_candidate(run: Run) -> bool:
    return run.resident > 0 and not run.resident_children and run.users == run.idle_users


def _is_one_stretch(upper: Run, lower: Run) -> bool:
    """Whether nothing branches off or ends between the two, and the same account pays for both."""
    return (
        len(upper.children) == 1
        and (upper.users, upper.idle_users) == (lower.users, lower.idle_users)
        and (upper.running, upper.pause) == (lower.running, lower.pause)
        and len(upper.waiters or ()) == len(lower.waiters or ())
        and upper.unspilled is lower.unspilled
        and (upper.account == lower.account or not lower.resident)
    )
