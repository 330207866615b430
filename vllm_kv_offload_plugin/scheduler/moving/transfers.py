"""Runs every transfer between the device, the pool and the tiers.

    device blocks  <-- copy -->  slots in the pool  <-- read, write -->  tier records

A transfer moves in pieces. Each piece gets slots, is *filled* unless RAM holds it already, is
*drained* unless RAM is its goal, and gives its slots back. Pieces are drained in their order, one
job at a time. Others only choose which transfer to start, and hear how it has ended.
"""

from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain, islice

from ...cache.context import Purpose, ReqContext
from ...cache.ram import Ram
from ...handlers.handler import Copy
from ...jobs import Job, JobTable
from ...messages import LoadOrder, StoreOrder
from ...observe import metrics
from ...storage.work import Part
from ...tiering.link import Ended, TierLink
from ...tiering.reads import Fetch
from ...tiering.request import Owner, Stretch
from ...tiering.tasks import Read
from ...tiering.transit import first_piece
from ...tiering.writes import Writer, Written
from ...vllm.blocks import block_ids
from ...vllm.protocols import Block
from .device_blocks import DeviceBlocks, Source
from .transfer import Piece, Then, Transfer, cached_start

# For each tier, so that a slow one holds up no other.
_MOST_WRITES, _MOST_WRITES_MOVING = 4096, 16
# Of RAM, for all tiers together. A write keeps its cached slots from eviction.
_WRITTEN_SHARE = 0.5
# So that one is filled while another is drained.
_PIECES_IN_TRANSIT = 2


class Transfers:
    def __init__(
        self, ram: Ram, blocks: DeviceBlocks, jobs: JobTable, tally: metrics.Tally, timeout_s: float
    ) -> None:
        self._ram, self.blocks, self._jobs, self._tally = ram, blocks, jobs, tally
        self._timeout_s = timeout_s
        self._to_copy_out: list[tuple[Transfer, Piece]] = []
        self._loads: dict[Transfer, None] = {}
        """Those whose end vLLM has not been sent."""
        self._held_loads: set[ReqContext] = set()
        self._writes: dict[Writer, deque[Transfer]] = {}

    def to_fill(
        self, owner: Owner, stretches: Iterable[Stretch], purpose: Purpose, lasting: bool = True
    ) -> list[Piece]:
        """Cached slots for what RAM lacks and wants of them. Pass them to `store`."""
        pieces = []
        for stretch in stretches:
            group = stretch.group.index
            blocks = stretch.blocks[len(stretch.blocks) - len(stretch.on_device) :]
            for slots in self._ram.slots.to_fill(
                owner.keys, group, blocks, owner.context, purpose, lasting
            ):
                pieces.append(Piece(slots, stretch.device_blocks(slots.blocks), stretch.extent))
        return pieces

    def store(self, owner: Owner, pieces: list[Piece], then: Then | None = None) -> None:
        """From the device to RAM. Without pieces, nothing happens."""
        if pieces:
            transfer = Transfer(owner, then, pieces)
            source = self._pin(transfer, [block for piece in pieces for block in piece.on_device])
            for piece in pieces:
                self._copy_out(transfer, piece, source)

    def load(self, owner: Owner, pieces: list[Piece], then: Then, is_in_step: bool) -> None:
        """From RAM to the device."""
        self._loads[Transfer(owner, then, pieces, to_device=True, is_in_step=is_in_step)] = None

    def fail_load(self, owner: Owner, pieces: list[Piece], then: Then) -> None:
        """Tell vLLM that the tokens which it has settled on can't be loaded."""
        self._loads[Transfer(owner, then, pieces, to_device=True, is_whole=False)] = None

    def read(self, owner: Owner, fetch: Fetch) -> None:
        """From the tiers to RAM."""
        to_fill, (context, keys, *_) = self._ram.slots.to_fill, owner
        for each in fetch.stretches:
            for slots in to_fill(keys, each.group.index, each.blocks, context, Purpose.TIER_READ):
                piece = Piece(slots, (), each.extent)
                transfer = Transfer(owner, None, [piece], fetch=fetch)
                self._read(transfer, piece, fetch.tier_at(each.tier))

    def stream(self, owner: Owner, fetch: Fetch, then: Then) -> None:
        """From the tiers to the device. Only verified pieces reach it."""
        transfer = Transfer(owner, then, [], fetch=fetch, to_device=True)
        transfer.waiting = [(stretch, None) for stretch in fetch.stretches]
        transfer.deadline = self._deadline()
        self._loads[transfer] = None

    def write(
        self, owner: Owner, stretches: Iterable[Stretch], writer: Writer, used_ns: int, asks: bool
    ) -> None:
        """To a tier: from RAM what that has, and the rest from the device.

        If it `asks`, the tier first says which attention KV it has already.
        """
        queue = self._writes.setdefault(writer, deque())
        if len(queue) >= _MOST_WRITES:
            writer.tier.count(metrics.TIER_DROPPED_STORES)
            return
        transfer = Transfer(owner, None, [], writer=writer, used_ns=used_ns)
        transfer.waiting = [(s, self._pin(transfer, s.on_device)) for s in stretches]
        transfer.deadline = self._deadline()
        queue.append(transfer)
        if asks:
            dense = [stretch for stretch, _ in transfer.waiting if not stretch.group.is_sparse]
            parts = [Part(s.group.index, s.blocks, (), s.extent) for s in dense]
            transfer.is_asking, layout = True, self._ram.layout
            writer.write(
                owner, used_ns, parts, lambda w: transfer.skip_attention(layout, w.first_missing)
            )

    def hold_load(self, context: ReqContext, is_held: bool) -> None:
        """Meanwhile nothing is copied to the request's blocks, and vLLM keeps them for it."""
        (self._held_loads.add if is_held else self._held_loads.discard)(context)

    def unpin(self, context: ReqContext) -> None:
        """The request has no blocks any more. It leaves no pins, and is sent no more pieces."""
        self.blocks.watch_owned(context)
        for transfer in self._loads:
            transfer.is_whole &= transfer.owner.context is not context

    def cancel_all(self) -> None:
        """Nothing more moves between the device and the tiers."""
        for transfer in self._loads:
            transfer.is_whole &= transfer.fetch is None
        self.cancel_writes(lambda context: True)
        self._writes.clear()

    def cancel_writes(self, is_unwanted: Callable[[ReqContext], bool]) -> None:
        """Only the jobs that have been ordered still reach a tier."""
        for transfer in chain.from_iterable(self._writes.values()):
            if is_unwanted(transfer.owner.context):
                self._end(transfer)

    @property
    def unfinished_writes(self) -> int:
        return sum(not each.has_ended for queue in self._writes.values() for each in queue)

    @property
    def is_busy(self) -> bool:
        return bool(self._to_copy_out or self._loads or any(self._writes.values()))

    def plan_step(self) -> tuple[list[LoadOrder], list[StoreOrder]]:
        """Loads have the first choice of slots, since requests wait for them."""
        loads = [*filter(None, map(self._advance_load, [*self._loads]))] if self._loads else []
        for writer, queue in self._writes.items():
            if queue:
                self._advance_writes(writer, queue)
        if not self._to_copy_out:
            return loads, []
        batch, self._to_copy_out = self._to_copy_out, []
        pieces = [piece for _, piece in batch]
        job_id = self._jobs.add(partial(self._copied_out, batch), partial(self._quarantine, pieces))
        return loads, [StoreOrder(job_id, self._copies(pieces))]

    # Getting slots.

    def _deadline(self) -> float:
        return self._ram.now + self._timeout_s

    def _pin(self, transfer: Transfer, blocks: Sequence[Block]) -> Source:
        transfer.sources.append(self.blocks.pin(transfer.owner.context, blocks))
        return transfer.sources[-1]

    def _next_in_transit(self, transfer: Transfer, tier: TierLink, frames: int) -> range:
        stretch = transfer.waiting[0][0]
        most = frames // _PIECES_IN_TRANSIT // self._ram.block_frames[stretch.group.index]
        return first_piece(self._ram.layout, stretch, tier.traits, most)

    def _advance_load(self, transfer: Transfer) -> LoadOrder | None:
        allocator, context = self._ram.slots, transfer.owner.context
        while transfer.waiting and transfer.is_whole:
            stretch = transfer.waiting[0][0]
            assert transfer.fetch
            tier = transfer.fetch.tier_at(stretch.tier)
            blocks = self._next_in_transit(transfer, tier, allocator.transit_frames // 2)
            slots = allocator.in_transit(stretch.group.index, blocks, context, Purpose.TIER_READ)
            if slots is None:
                transfer.is_whole = self._ram.now < transfer.deadline
                break
            self._read(transfer, transfer.take(slots, self._deadline()), tier)
        # vLLM may reuse the request's blocks as soon as it hears that the load has ended.
        must_wait = transfer.draining or context in self._held_loads
        return None if must_wait else self._copy_in(transfer)

    def _advance_writes(self, writer: Writer, queue: deque[Transfer]) -> None:
        ram, moving = self._ram, [*islice(queue, _MOST_WRITES_MOVING)]
        share = ram.slots.transit_frames // len(self._writes)
        frames = [0, 0]  # Those that are cached, and those in transit.
        for piece in (piece for each in moving for piece in (*each.draining, *each.pieces)):
            frames[piece.source is not None] += len(piece.slots.frames)
        if any(load.waiting for load in self._loads):
            frames[1] += share
        begun: set[ReqContext] = set()
        for transfer in moving:
            # An answer's first pack goes on from the prompt's last.
            if transfer.owner.context in begun or transfer.has_ended:
                continue
            begun.add(transfer.owner.context)
            if not transfer.is_asking:
                self._take_for_write(transfer, frames, share)
                if not transfer.draining:
                    self._write_out(transfer, writer)
        for _ in moving:
            queue.popleft()
        queue.extendleft(transfer for transfer in reversed(moving) if not transfer.has_ended)

    def _take_for_write(self, transfer: Transfer, frames: list[int], share: int) -> None:
        ram, (context, keys, *_) = self._ram, transfer.owner
        assert transfer.writer
        most_cached = ram.total_frames * _WRITTEN_SHARE / len(self._writes)
        answers = ram.answers(keys, context, Purpose.TIER_WRITE) if transfer.waiting else []
        is_lost = False
        while transfer.waiting and not is_lost:
            (stretch, source), slots = transfer.waiting[0], None
            group = stretch.group.index
            cached = cached_start(ram.layout, stretch, answers[group])
            if cached is None:  # That store has a deadline of its own, and a step may be long.
                transfer.deadline = self._deadline()
            elif cached and frames[0] <= most_cached:
                slots = ram.slots.to_read(keys, group, cached, context, Purpose.TIER_WRITE)
                is_lost = slots is None
            elif not cached:
                blocks = self._next_in_transit(transfer, transfer.writer.tier, share)
                intact = self.blocks.intact(source, stretch.device_blocks(blocks)) if source else 0
                is_lost = intact < len(blocks) or not share
                if not is_lost and frames[1] < share:
                    slots = ram.slots.in_transit(group, blocks, context, Purpose.TIER_WRITE)
            if slots is None:
                break
            piece = transfer.take(slots, self._deadline())
            frames[not cached] += len(slots.frames)
            if source and not cached:
                self._copy_out(transfer, piece, source)
        if transfer.waiting and (is_lost or ram.now > transfer.deadline):
            transfer.waiting.clear()
            transfer.is_whole = False

    # Filling them.

    def _copy_out(self, transfer: Transfer, piece: Piece, source: Source) -> None:
        piece.source, piece.is_filling = source, True
        self._to_copy_out.append((transfer, piece))

    def _copied_out(self, batch: list[tuple[Transfer, Piece]], job: Job) -> None:
        self._count(metrics.STORE, job)
        if not job.success:
            self._tally.add(metrics.STORE_FAILURES)
        for transfer, piece in batch:
            assert piece.source
            intact = self.blocks.intact(piece.source, piece.on_device)
            if intact < len(piece.on_device):
                self._tally.add(metrics.VOIDED_BLOCKS, len(piece.on_device) - intact)
            self._filled(transfer, piece, intact if job.success else 0)

    def _read(self, transfer: Transfer, piece: Piece, tier: TierLink, done: int = 0) -> None:
        """What one tier fails to give is asked of the next."""
        fetch, slots, owner = transfer.fetch, piece.slots, transfer.owner
        assert fetch
        frames = slots.frames[done * self._ram.block_frames[slots.group] :]
        part = Part(slots.group, slots.blocks[done:], frames, piece.extent)

        def ended(job: Ended) -> None:
            self._charge(owner, job.seconds)
            good = done + fetch.verified(self._ram, tier, part, job)
            if good < len(slots.blocks):
                later = fetch.tier_after(tier.traits.position)
                # A stuck job may yet write to the frames.
                if later and not (job.is_stuck or transfer.has_ended):
                    return self._read(transfer, piece, later, good)
                fetch.failed()
            return self._filled(transfer, piece, good)

        piece.is_filling = True
        tier.send(owner, Read(part), ended, partial(self._quarantine, [piece]))

    def _filled(self, transfer: Transfer, piece: Piece, good: int) -> None:
        piece.is_filling = False
        is_good = good == len(piece.slots.blocks)
        transfer.is_whole &= is_good
        if transfer.has_ended or not (transfer.writer or transfer.to_device):
            transfer.pieces.remove(piece)
            if not transfer.pieces:
                self._release_sources(transfer)
            self._ram.slots.settle(piece.slots, good, transfer.owner.origin)
            if not transfer.pieces:
                self._end(transfer)
        elif transfer.writer and not is_good:
            self._end(transfer)

    # Draining them.

    def _copy_in(self, transfer: Transfer) -> LoadOrder | None:
        """The last order names the request, and so has the workers tell vLLM how it has ended."""
        pieces = transfer.begin_drain() if transfer.is_whole else []
        is_last = not (transfer.is_whole and transfer.has_more)
        if not (pieces or is_last):
            return None

        def ended(job: Job) -> None:
            self._count(metrics.LOAD, job)
            self._charge(transfer.owner, max(report.seconds for report in job.reports))
            # Cached blocks that failed are dropped, so that no request tries them again.
            self._drained(transfer, pieces, job.success, are_good=job.success)
            if is_last:
                self._end(transfer)

        targets = [block for piece in pieces for block in piece.on_device]
        job_id = self._jobs.add(ended, partial(self._quarantine, pieces, targets))
        request_id = transfer.owner.context.req_id if is_last and not transfer.is_in_step else None
        if is_last:
            del self._loads[transfer]
        copies = self._copies(pieces) if transfer.is_whole else None
        return LoadOrder(job_id, request_id, copies, transfer.is_in_step)

    def _write_out(self, transfer: Transfer, writer: Writer) -> None:
        """While planning a step, so that no reset can come between this and the workers."""

        def ended(written: Written) -> None:
            self._drained(transfer, pieces, written.is_whole, are_good=True)
            if not (written.is_whole and transfer.has_more):
                self._end(transfer)

        if not (transfer.waiting or any(piece.is_filling for piece in transfer.pieces)):
            self._release_sources(transfer)
        if pieces := transfer.begin_drain():
            parts = [piece.part for piece in pieces]
            on_stuck = partial(self._quarantine, pieces)
            writer.write(transfer.owner, transfer.used_ns, parts, ended, on_stuck)
        elif not transfer.has_more:
            self._end(transfer)

    def _drained(
        self, transfer: Transfer, pieces: list[Piece], success: bool, are_good: bool
    ) -> None:
        transfer.draining = ()
        transfer.is_whole &= success
        for piece in pieces:
            self._ram.slots.settle(piece.slots, len(piece.slots.blocks) * are_good)

    # The end.

    def _release_sources(self, transfer: Transfer) -> None:
        while transfer.sources:
            self.blocks.release(transfer.sources.pop())

    def _end(self, transfer: Transfer) -> None:
        """Pieces that a job still has give their slots back when that ends."""
        if transfer.has_ended:
            return
        transfer.has_ended, pieces = True, transfer.pieces
        transfer.pieces = [piece for piece in pieces if piece.is_filling]
        transfer.waiting.clear()
        self._release_sources(transfer)
        for piece in pieces:
            if not piece.is_filling:
                self._ram.slots.settle(piece.slots, len(piece.slots.blocks))
        if not transfer.is_whole and transfer.writer:
            transfer.writer.tier.count(metrics.TIER_DROPPED_STORES)
        if not transfer.is_whole and transfer.to_device:
            self._tally.add(metrics.LOAD_FAILURES)
        if transfer.then:
            transfer.then(transfer.is_whole)

    def _quarantine(self, pieces: list[Piece], targets: Sequence[Block] = ()) -> Callable[[], None]:
        """Keep all that a stuck job may still touch out of use, until the result is called."""
        releases = [self._ram.slots.withhold(piece.slots.frames) for piece in pieces]
        releases.append(self.blocks.withhold(targets))

        def release_all() -> None:
            for release in releases:
                release()

        return release_all

    def _copies(self, pieces: list[Piece]) -> list[Copy]:
        by_group: dict[int, tuple[list[Block], array[int]]] = defaultdict(lambda: ([], array("i")))
        for piece in pieces:
            slots, (blocks, frames) = piece.slots, by_group[piece.slots.group]
            blocks += piece.on_device
            unused = len(slots.blocks) - len(piece.on_device)
            frames += slots.frames[unused * self._ram.block_frames[slots.group] :]
        return [Copy(g, block_ids(own), frames) for g, (own, frames) in by_group.items() if own]

    def _charge(self, owner: Owner, seconds: float) -> None:
        owner.breakdown.loading_seconds += seconds
        self._tally.add(metrics.LOADING_SECONDS, seconds)

    def _count(self, direction: metrics.Direction, job: Job) -> None:
        for report in job.reports:
            self._tally.transfer(direction, report.size, report.seconds)
