"""Takes the operator's commands out of requests, and answers them in the responses."""

import math
from dataclasses import replace
from typing import Any

from ... import commands
from ...cache.context import ReqContext
from ...cache.ram import Ram
from ...commands import Erase, Pin, Unpin
from ...config import Settings
from ...errors import UsageError
from ...tiering.preloads import Preloads
from ..moving.backups import Backups
from ..queue.tiers import Tiers
from ..requests import Tracked
from .eraser import Eraser
from .pinner import Pinner
from .warm_start import WarmStart


class Operator:
    def __init__(
        self, settings: Settings, ram: Ram, tiers: Tiers, backups: Backups | None, eraser: Eraser
    ) -> None:
        self._eraser, self._preloads = eraser, Preloads(ram, tiers.prefetches)
        self._pinner = Pinner(ram, tiers.links, self._preloads, backups, settings.max_pinned_bytes)
        warm_start = WarmStart(ram, tiers.links if settings.warm_start else (), self._preloads)
        self._renewed = self._pinner, warm_start
        self._replies: dict[ReqContext, dict[str, Any] | Pin] = {}
        self.arrived, self.end_step = eraser.arrived, eraser.end_step

    def obey(self, context: ReqContext) -> ReqContext:
        """First of all for a new request. Returns the context that it goes on with."""
        if (value := context.kv_transfer_params.get(commands.PARAMETER)) is None:
            return context
        reply: dict[str, Any] | Pin
        try:
            match commands.verified(value):
                case Erase() as command:
                    reply = {"pins": self._pinner.erase(command.name)} | self._eraser.erase(command)
                case Pin(name) as reply:
                    self._pinner.check_space(name, context.prompt_tokens)
                    context = replace(context, is_pinned=True)
                case Unpin(name):
                    self._pinner.release(name)
                    reply = self._pinner.describe()
                case _:
                    reply = self._pinner.describe()
        except UsageError as error:
            reply = {"error": str(error)}
        self._replies[context] = reply
        return context

    def finished(self, tracked: Tracked, stored_chunks: int) -> dict[str, Any]:
        """Returns what its response gets."""
        self._eraser.finished(tracked)
        if (reply := self._replies.pop(tracked.context, None)) is None:
            return {}
        if isinstance(reply, Pin):
            try:
                self._pinner.pin(reply.name, tracked, stored_chunks)
                reply = self._pinner.describe()
            except UsageError as error:
                reply = {"error": str(error)}
        return {commands.PARAMETER: reply}

    @property
    def is_busy(self) -> bool:
        """Whether it has work for the tiers that must not wait for the next request."""
        pinner, warm_start = self._renewed
        return self._preloads.is_busy or min(pinner.due_at, warm_start.due_at) == -math.inf

    def plan_step(self, now: float) -> None:
        for each in self._renewed:
            if each.due_at <= now:
                each.renew()
        if self._preloads.is_busy:
            self._preloads.plan_step()

    def reset(self) -> None:
        self._preloads.clear()
        self._pinner.hold()
