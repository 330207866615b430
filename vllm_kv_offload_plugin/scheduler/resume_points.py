"""Chooses where a hybrid's windows and states are kept, and finds them on the device."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..cache.groups import Kind, KVGroup
from ..cache.ram import Ram
from ..vllm import compat
from ..vllm.model import Model
from ..vllm.protocols import Block, DeviceCache, Request
from .requests import Tracked


@dataclass(slots=True)
class _Points:
    """In chunks."""

    prompt: int
    """Where the same prompt would resume."""
    chosen: tuple[int, ...]
    unstored: list[int]


class ResumePoints:
    def __init__(self, model: Model, device: DeviceCache, ram: Ram, has_tiers: bool) -> None:
        self._size = model.layout.chunk_tokens
        self._state_tokens = model.prompt_state_tokens
        # A decode engine may await a prompt's end in a tier, and a tail hangs on it.
        self._keeps_ends = has_tiers or model.has_tails
        self._device = device
        self._ram = ram
        self._points: dict[Tracked, _Points] = {}

    def choose(self, tracked: Tracked, limit: int, hit: range) -> None:
        """`limit` is in chunks, and `hit` are the tokens that RAM adds.

        This is part of the lookup, because vLLM sizes a first prefill step before it allocates.
        """
        request = tracked.request
        prompt = min(self.reusable_tokens(request) // self._size, limit)
        wanted = self._ram.resume_points(
            tracked.current_keys(),
            tracked.context,
            hit.stop // self._size,
            prompt,
            keeps_end=self._keeps_ends or bool(tracked.hints.retains),
        )
        if prompt in wanted:
            wanted.add(request.shared_prefix_boundary // self._size)
        points = sorted(point for point in wanted if 0 < point <= limit)
        self._points[tracked] = _Points(prompt, tuple(points), points)
        if hit:
            # Without this, vLLM would not cache the window or state that is about to be loaded.
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, hit.stop)
        self.ask_for_state(tracked, hit.stop)

    def chosen(self, tracked: Tracked) -> tuple[int, ...]:
        points = self._points.get(tracked)
        return points.chosen if points else ()

    def forget(self, tracked: Tracked) -> None:
        self._points.pop(tracked, None)

    def take_reached(self, tracked: Tracked, chunks: int) -> list[tuple[int, bool]]:
        """The points to store now that `chunks` are computed, and whether each is to last.

        Past the prompt, the newest chunk is a point only until the answer has grown further.
        """
        points = self._points.setdefault(tracked, _Points(0, (), []))
        reached = []
        while points.unstored and points.unstored[0] <= chunks:
            reached.append((points.unstored.pop(0), True))
        if chunks > points.prompt:
            reached.append((chunks, False))
        return reached

    def reusable_tokens(self, request: Request) -> int:
        """How much of its prompt the same prompt could hit."""
        return request.num_prompt_tokens - max(self._device.block_pool.num_hash_lookahead_tokens, 1)

    def ask_for_state(self, tracked: Tracked, computed: int) -> None:
        """Have vLLM end a prefill step at the next resume point, and keep the state there."""
        if not (unit := self._state_tokens):
            return
        kept_anyway = self.reusable_tokens(tracked.request) // unit * unit
        for point in self._points[tracked].unstored:
            if (tokens := point * self._size) > computed:
                if tokens != kept_anyway:
                    tracked.request.shared_prefix_boundary = tokens
                return

    def sources(
        self, tracked: Tracked, group: KVGroup, group_id: int, table: Sequence[Block], point: int
    ) -> Sequence[Block]:
        """The device blocks with the group's window or state at a point."""
        if group.kind is Kind.MAMBA:
            return self._state(tracked, group, group_id, table, point)
        needed = group.needed_blocks(point * self._size)
        return table[needed.start : needed.stop]

    def _state(
        self, tracked: Tracked, group: KVGroup, group_id: int, table: Sequence[Block], point: int
    ) -> Sequence[Block]:
        """A Mamba table is not positional, so only two kinds of block are trusted.

        They are those that the device's own prefix cache would serve, and the one that vLLM
        holds for an answer's end.
        """
        device, request, tokens = self._device, tracked.request, point * self._size
        if cached := device.block_pool.get_cached_block(tracked.device_hash(point), [group_id]):
            return cached
        manager = device.coordinator.single_type_managers[group_id]
        processed = request.num_computed_tokens - request.num_in_flight_tokens
        if tokens > request.num_prompt_tokens and compat.holds_decode_state(
            manager, request, processed, tokens
        ):
            return table[tokens // group.block_tokens - 1 :][:1]
        return ()
