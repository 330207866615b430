"""Tells which requests have reached a length, without looking at each of them in every step."""

from collections import defaultdict
from collections.abc import Mapping

from ..requests import Tracked


class Timetable:
    """A decoding request grows by a few tokens a step at most, so it can sleep until it is near."""

    def __init__(self, step_tokens: int) -> None:
        self._step_tokens = step_tokens
        self._step = 0
        self._entries: dict[str, tuple[Tracked, int]] = {}
        self._awake: dict[str, None] = {}
        # Ids, so that no finished request is kept alive. A stale one only wakes another early.
        self._wake_at: defaultdict[int, dict[str, None]] = defaultdict(dict)

    def __contains__(self, tracked: Tracked) -> bool:
        return tracked.context.req_id in self._entries

    def set(self, tracked: Tracked, tokens: int) -> None:
        self._entries[tracked.context.req_id] = tracked, tokens
        self._awake[tracked.context.req_id] = None

    def discard(self, tracked: Tracked) -> None:
        self._entries.pop(tracked.context.req_id, None)
        if not self._entries:
            self.clear()

    def clear(self) -> None:
        self._entries.clear()
        self._awake.clear()
        self._wake_at.clear()

    def skip_step(self) -> bool:
        """In place of `reached`, if all are asleep. Returns whether they are."""
        are_asleep = not self._awake and self._step + 1 not in self._wake_at
        self._step += are_asleep
        return are_asleep

    def reached(self, scheduled: Mapping[str, int]) -> list[tuple[Tracked, int]]:
        """Call once a step. Those that this step takes to their length, and their tokens in it."""
        self._step += 1
        if woken := self._wake_at.pop(self._step, None):
            self._awake |= woken
        if not self._awake:
            return []
        reached, awake, self._awake = [], self._awake, {}
        for request_id in awake:
            if entry := self._entries.get(request_id):
                (tracked, due), tokens = entry, scheduled.get(request_id, 0)
                request = tracked.request
                end = request.num_computed_tokens + tokens
                if tokens and end >= due:
                    reached.append((tracked, tokens))
                steps = (due - end) // self._step_tokens
                # A session's next input may come in any step.
                if tokens and steps > 1 and end >= request.num_tokens and not request.resumable:
                    self._wake_at[self._step + steps][request_id] = None
                else:
                    self._awake[request_id] = None
        return reached
