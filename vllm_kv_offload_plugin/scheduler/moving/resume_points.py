"""Chooses where a hybrid's windows and states are kept."""

from collections import defaultdict
from dataclasses import dataclass

from ...cache.ram import Ram
from ...vllm.model import Model
from ...vllm.protocols import DeviceCache, Request
from ..requests import Tracked


@dataclass(slots=True)
class _Points:
    """In chunks."""

    prompt: int
    """Where the same prompt would resume."""
    for_ram: set[int]
    unreached: list[int]
    """Those, and the prompt's end if only the tiers want that."""


class ResumePoints:
    def __init__(self, model: Model, device: DeviceCache, ram: Ram, has_tiers: bool) -> None:
        self._size = model.layout.chunk_tokens
        self._state_tokens = model.prompt_state_tokens
        self._has_tails, self._has_tiers = model.has_tails, has_tiers
        self._device = device
        self._ram = ram
        self._points: defaultdict[Tracked, _Points] = defaultdict(lambda: _Points(0, set(), []))

    def choose(self, tracked: Tracked, limit: int, hit: range) -> None:
        """`limit` is how many chunks may be kept, and `hit` are the tokens that are loaded.

        This is part of the lookup, because vLLM sizes a first prefill step before it allocates.
        """
        request = tracked.request
        ram_limit = min(limit, self._ram.capacity_chunks)
        end = min(self.reusable_tokens(request) // self._size, limit)
        prompt = min(end, ram_limit)
        wanted = self._ram.history.resume_points(
            tracked.current_keys(),
            tracked.context,
            hit.stop // self._size,
            prompt,
            keeps_end=self._has_tails or tracked.is_kept,  # A tail hangs on it.
        )
        if prompt in wanted:
            wanted.add(request.shared_prefix_boundary // self._size)
        for_ram = {point for point in wanted if 0 < point <= ram_limit}
        # A decode engine may await the prompt's end in a tier.
        for_tiers = {end} if self._has_tiers and end else set()
        self._points[tracked] = _Points(prompt, for_ram, sorted(for_ram | for_tiers))
        if hit:
            # Without this, vLLM would not cache the window or state that is about to be loaded.
            request.shared_prefix_boundary = max(request.shared_prefix_boundary, hit.stop)
        self.ask_for_state(tracked, hit.stop)

    def forget(self, tracked: Tracked) -> None:
        self._points.pop(tracked, None)

    def take_reached(self, tracked: Tracked, chunks: int) -> dict[int, bool]:
        """The lasting points among the first `chunks`, and whether RAM wants each."""
        points, reached = self._points[tracked], {}
        while points.unreached and points.unreached[0] <= chunks:
            point = points.unreached.pop(0)
            reached[point] = point in points.for_ram
        return reached

    def is_past_prompt(self, tracked: Tracked, chunks: int) -> bool:
        """There, the newest chunk is a point only until the answer has grown further."""
        return chunks > self._points[tracked].prompt

    def reusable_tokens(self, request: Request) -> int:
        """How much of its prompt the same prompt could hit."""
        return request.num_prompt_tokens - max(self._device.block_pool.num_hash_lookahead_tokens, 1)

    def ask_for_state(self, tracked: Tracked, computed: int) -> None:
        """Have vLLM end a prefill step at the next resume point, and keep the state there."""
        if not (unit := self._state_tokens):
            return
        kept_anyway = self.reusable_tokens(tracked.request) // unit * unit
        for point in self._points[tracked].unreached:
            if (tokens := point * self._size) > computed:
                if tokens != kept_anyway:
                    tracked.request.shared_prefix_boundary = tokens
                return
