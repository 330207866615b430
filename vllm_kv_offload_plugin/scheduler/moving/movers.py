"""Builds the choosers of transfers for requests that have blocks, and calls them in their order."""

from collections.abc import Mapping, Sequence

from ...cache.ram import Ram
from ...tiering.writes import Writer
from ...vllm.model import Model
from ...vllm.protocols import DeviceCache, Step
from ..requests import Tracked
from .backups import Backups
from .loads import Loads
from .spills import Spills
from .stores import Stores
from .stretches import Stretches
from .swaps import Swaps
from .transfers import Transfers


class Movers:
    def __init__(
        self,
        model: Model,
        device: DeviceCache,
        ram: Ram,
        transfers: Transfers,
        writers: Sequence[Writer],
        in_step_frames: float,
    ) -> None:
        self.transfers, self._step_tokens = transfers, model.step_tokens
        stretches = Stretches(model, device)
        self.spills = spills = Spills(model, device, ram, transfers, stretches)
        self._swaps = swaps = Swaps(ram, spills, transfers)
        self.loads = Loads(model, device, ram, transfers, stretches, spills, swaps, in_step_frames)
        self.backups = Backups(ram, stretches, transfers, writers) if writers else None
        self.stores = Stores(model, device, ram, transfers, stretches, spills, self.backups)

    def lost_blocks(self, tracked: Tracked) -> None:
        self.stores.end(tracked)
        self.loads.forget(tracked.context)
        self.transfers.unpin(tracked.context)

    def passes_quietly(self, step: Step) -> bool:
        """In place of `plan_step`, if the step only decodes, and no store or spill is due."""
        tokens, requests = step.total_num_scheduled_tokens, len(step.num_scheduled_tokens)
        if not (0 < tokens <= requests * self._step_tokens and self.spills.has_margin):
            return False
        if self.stores.sleeps_through_step():
            self.spills.note_skipped(tokens)
            return True
        return False

    def plan_step(self, step: Step, requests: Mapping[str, Tracked]) -> None:
        self.loads.plan_step()
        self.stores.plan_step(step.num_scheduled_tokens)
        self.spills.plan_step(step.total_num_scheduled_tokens, self._swaps.exposed_chunks)
        if self.loads.tails:
            self.loads.tails.plan_step(step, requests)

    def reset(self) -> None:
        self.transfers.cancel_all()
        self._swaps.reset()
        # Requests that keep their blocks hold KV from before the reset, and must not store it.
        self.stores.end_all()
        self.transfers.blocks.uncache_if_in_use()
