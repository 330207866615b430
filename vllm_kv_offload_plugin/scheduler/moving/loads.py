"""Chooses the transfer for each hit that vLLM accepts."""

from functools import partial

from ...cache.context import Purpose, ReqContext
from ...cache.host_cache import Slots
from ...cache.ram import Ram
from ...tiering.reads import Fetch
from ...tiering.request import Stretch
from ...vllm.model import Model
from ...vllm.protocols import DeviceCache, Tables
from ..requests import Tracked
from .prompt_tails import PromptTails
from .spills import Spills
from .stretches import Stretches
from .swaps import Swaps
from .transfer import Piece, Then
from .transfers import Transfers


class Loads:
    def __init__(
        self,
        model: Model,
        device: DeviceCache,
        ram: Ram,
        transfers: Transfers,
        stretches: Stretches,
        spills: Spills,
        swaps: Swaps,
        in_step_frames: float,
    ) -> None:
        """Each step may load up to `in_step_frames` just before its forward pass."""
        self._ram, self._transfers, self._stretches = ram, transfers, stretches
        self._spills, self._swaps = spills, swaps
        self._device_caches = device.enable_caching
        self.tails = PromptTails(model, device, ram, transfers) if model.has_tails else None
        self._loaders: dict[bytes, ReqContext] = {}
        """By the first chunk of their load, until the device's own cache has that."""
        self._first_keys: dict[ReqContext, bytes] = {}
        self._budget_left = self._step_budget = in_step_frames if model.may_load_in_step else 0
        self._reserved: list[Slots] | None = None
        """For the latest lookup, if its load is to run within the step."""

    def before_lookup(self, tracked: Tracked) -> None:
        self._drop_reservation()
        self._swaps.before_lookup(tracked.current_keys())

    def offer(self, tracked: Tracked, hit: range, is_streamed: bool) -> bool:
        """vLLM is about to be promised these tokens. Returns whether it must wait for them."""
        if not is_streamed and self._reserve_in_step(tracked, hit):
            return False
        if self._ram.spilling.is_on:
            self._swaps.make_way(len(hit) / self._ram.layout.chunk_tokens + self._ram.point_chunks)
        return True

    def _reserve_in_step(self, tracked: Tracked, hit: range) -> bool:
        """Whether the load of these tokens is small enough for the request to run at once.

        Such a load must not fail, so the managers are asked for it before vLLM is answered.
        """
        ram, keys = self._ram, tracked.current_keys()
        if self._budget_left <= 0:
            return False
        wanted = [self._stretches.wanted(tracked, group, hit) for group in ram.layout.groups]
        frames = sum(len(blocks) * n for blocks, n in zip(wanted, ram.block_frames, strict=True))
        if frames > self._budget_left:
            return False
        found = [
            ram.slots.to_read(keys, group, blocks, tracked.context, Purpose.DEVICE)
            for group, blocks in enumerate(wanted)
            if blocks
        ]
        self._reserved = [slots for slots in found if slots]
        if None in found:
            self._drop_reservation()
        return self._reserved is not None

    def _drop_reservation(self) -> None:
        for slots in self._reserved or ():
            self._ram.slots.settle(slots, len(slots.blocks))
        self._reserved = None

    def plan_step(self) -> None:
        self._swaps.plan_step()
        self._drop_reservation()
        self._budget_left = self._step_budget

    def start(self, tracked: Tracked, tables: Tables, hit: range, fetch: Fetch | None) -> None:
        """Fill the blocks that vLLM has just allocated: with a `fetch`, straight from the tiers."""
        owner, size = tracked.owner(), self._ram.layout.chunk_tokens
        then = partial(self._ended, owner.context)
        has_tail = self.tails is not None and hit.stop % size > 0
        chunks = range(hit.start, hit.stop - hit.stop % size) if has_tail else hit
        targets = self._stretches.targets(tracked, tables, chunks)
        if self._reserved is not None:
            pieces = [Piece(slots, targets[slots.group].on_device) for slots in self._reserved]
            self._reserved = None
            self._budget_left -= sum(len(piece.slots.frames) for piece in pieces)
            self._transfers.load(owner, pieces, then, is_in_step=True)
            self._spills.note_taken(sum(len(piece.on_device) for piece in pieces))
            return
        self._spills.note_loaded(len(hit) / size)
        self._swaps.allocated(owner.context, (b for target in targets for b in target.on_device))
        if self._device_caches and hit.stop // size > hit.start // size:
            # Others with the same prefix may wait for this load, and then hit on the device.
            key = self._first_keys[owner.context] = owner.keys[hit.start // size]
            self._loaders.setdefault(key, owner.context)
        if fetch:
            self._stream(tracked, targets, fetch)
        else:
            self._from_ram(tracked, tables, hit, [t for t in targets if t.on_device])

    def _stream(self, tracked: Tracked, targets: list[Stretch], fetch: Fetch) -> None:
        stretches = []
        for stretch in fetch.stretches:
            target, read = targets[stretch.group.index], stretch.blocks
            if own := range(
                max(target.blocks.start, read.start), min(target.blocks.stop, read.stop)
            ):
                stretches.append(stretch._replace(blocks=own, on_device=target.device_blocks(own)))
        owner, then = tracked.owner(), partial(self._ended, tracked.context)
        if sum(len(each.blocks) for each in stretches) < sum(len(each.blocks) for each in targets):
            self._transfers.fail_load(owner, [], then)
        else:
            self._transfers.stream(owner, fetch._replace(stretches=stretches), then)

    def _from_ram(
        self, tracked: Tracked, tables: Tables, hit: range, targets: list[Stretch]
    ) -> None:
        """It fails if vLLM has shortened the hit to an end that can't be resumed from."""
        ram, owner, pieces = self._ram, tracked.owner(), list[Piece]()
        then: Then = partial(self._ended, owner.context)
        can_resume = not any(hit.stop % group.block_tokens for group in ram.layout.groups)
        if self.tails and hit.stop % ram.layout.chunk_tokens:
            pieces, then = self.tails.to_load(tracked, tables, hit.stop, then)
            can_resume = bool(pieces)
            targets = [target for target in targets if not target.group.is_sparse]
        for group, blocks, on_device, *_ in targets if can_resume else ():
            slots = ram.slots.to_read(
                owner.keys, group.index, blocks, owner.context, Purpose.DEVICE
            )
            if slots is None:
                can_resume = False
                break
            pieces.append(Piece(slots, on_device))
        if can_resume:
            self._transfers.load(owner, pieces, then, is_in_step=False)
        else:
            self._transfers.fail_load(owner, pieces, then)

    def _ended(self, context: ReqContext, success: bool) -> None:
        self._swaps.load_ended(context)
        if not success:
            self.forget(context)

    def loader_of(self, tracked: Tracked, start: int) -> ReqContext | None:
        """The request that is loading the chunk of `tracked` that begins at token `start`."""
        if not self._loaders:
            return None
        return self._loaders.get(tracked.current_keys()[start // self._ram.layout.chunk_tokens])

    def forget(self, context: ReqContext) -> None:
        """The request's load has reached the device's prefix cache, or never will."""
        key = self._first_keys.pop(context, None)
        if key is not None and self._loaders.get(key) is context:
            del self._loaders[key]
