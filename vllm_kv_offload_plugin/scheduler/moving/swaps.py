"""Has a load wait until the KV that it is about to overwrite on the device has been spilled.

vLLM gives a load all of its blocks at once, and several loads in one step. No margin of free blocks
covers that. But nothing touches those blocks before the load does, so what they held can still be
copied out. Loads take turns at this, since each frees the frames that the next one's spills need.
"""

from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ...cache.context import ReqContext
from ...cache.keys import Keys
from ...cache.ram import Ram
from ...vllm.protocols import Block
from .spills import Leaving, Spills
from .transfers import Transfers

# Of RAM. So much may be there twice, as the source of a load and as what makes way for it.
_AT_ONCE = 1 / 16


@dataclass(eq=False, slots=True)
class _Swap:
    leaving: list[Leaving]
    chunks: float
    """Of the load that it makes way for."""
    exposed: list[Block]
    """Those of its blocks that are still among vLLM's free ones."""
    spared: dict[int, bytes | None] = field(default_factory=dict)
    loads: list[ReqContext] = field(default_factory=list)
    """Those that wait for it."""
    spills: int = 0


class Swaps:
    def __init__(self, ram: Ram, spills: Spills, transfers: Transfers) -> None:
        self._ram, self._spills, self._transfers = ram, spills, transfers
        self._waiting: deque[_Swap] = deque()
        self._begun: dict[ReqContext, float] = {}
        """The chunks of each load whose spills have begun, until it has ended."""
        self._offered: dict[int, bytes | None] = {}
        """The hashes of the exposed blocks by id, just before vLLM allocates a load."""
        self._held: Counter[ReqContext] = Counter()

    def make_way(self, chunks: float) -> None:
        """vLLM is about to allocate a load. Have it take what the policy values least."""
        spills = self._spills
        out_of_reach = self.exposed_chunks + spills.copying_chunks
        if leaving := spills.take_for(chunks + out_of_reach, least_free=chunks):
            # What stays exposed may be lost, so it had better be a prompt's end than its start.
            blocks = [block for each in reversed(leaving) for block in spills.blocks_of(each)]
            self._transfers.blocks.hand_on_next(blocks[: round(chunks * spills.chunk_blocks)])
            self._waiting.append(_Swap(leaving, chunks, blocks))
        self._offered = {b.block_id: b.block_hash for swap in self._waiting for b in swap.exposed}

    def allocated(self, context: ReqContext, targets: Iterable[Block]) -> None:
        """Right after `make_way`."""
        offered, self._offered = self._offered, {}
        if not offered:
            return
        taken = {b.block_id: held for b in targets if (held := offered.get(b.block_id))}
        # A spill reads its whole prefix, so any of those that wait may need these blocks.
        for swap in self._waiting if taken else ():
            swap.spared |= taken
            swap.exposed = [block for block in swap.exposed if block.block_id not in taken]
            swap.loads.append(context)
            self._held[context] += 1
            self._transfers.hold_load(context, is_held=True)

    def before_lookup(self, keys: Keys) -> None:
        """Neither the device nor RAM would show what a request needs of a swap that waits."""
        for swap in [s for s in self._waiting if any(each.is_in(keys) for each in s.leaving)]:
            self._begin(swap)

    @property
    def exposed_chunks(self) -> float:
        return sum(len(swap.exposed) for swap in self._waiting) / self._spills.chunk_blocks

    def plan_step(self) -> None:
        most, self._offered = self._ram.attention_chunks * _AT_ONCE, {}
        for swap in list(self._waiting):
            busy = sum(self._begun.values())
            is_turn = swap is self._waiting[0] and (not busy or busy + swap.chunks <= most)
            if is_turn or not swap.loads or (swap.exposed and self._spills.is_tight):
                self._begin(swap)

    def _begin(self, swap: _Swap) -> None:
        def spilled(*_: object) -> None:
            swap.spills -= 1
            if not swap.spills:
                self._let_loads_go(swap)

        self._waiting.remove(swap)
        # It frees frames soon only if it waits for no other swap.
        if swap.loads and not any(swap.loads[0] in other.loads for other in self._waiting):
            self._begun[swap.loads[0]] = swap.chunks
        swap.spills = 1 + sum(self._spills.spill(e, swap.spared, spilled) for e in swap.leaving)
        spilled()

    def _let_loads_go(self, swap: _Swap) -> None:
        for context in swap.loads:
            self._held[context] -= 1
            if not self._held[context]:
                del self._held[context]
                self._transfers.hold_load(context, is_held=False)

    def load_ended(self, context: ReqContext) -> None:
        self._begun.pop(context, None)

    def reset(self) -> None:
        self._offered = {}
        while self._waiting:
            self._let_loads_go(self._waiting.pop())
