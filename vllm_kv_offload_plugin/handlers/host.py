"""The handler for engines whose KV cache is in host memory."""

import time
from collections.abc import Callable, Sequence

from .handler import Copy
from .host_kernel import compile_copier
from .lanes import LaneHandler
from .pages import DevicePages
from .pieces import PieceMap, Pieces
from .pool import HostPool

# A job this large would only push the model's data out of the CPU's caches.
_STREAMED_JOB_BYTES = 4 << 20


class HostHandler(LaneHandler):
    def __init__(self, pages: DevicePages, pool: HostPool) -> None:
        self._copy_pieces = compile_copier()
        self._map = PieceMap(pages, pool)
        super().__init__(pages, pool)

    def load_in_step(self, copies: Sequence[Copy]) -> Callable[[], float | None]:
        started = time.perf_counter()
        self._copy(copies, None, to_device=True)
        seconds = time.perf_counter() - started
        return lambda: seconds

    def _copy(self, copies: Sequence[Copy], fence: None, to_device: bool) -> None:
        pieces = self._map.pieces(copies)
        is_streamed = pieces.sizes.sum() >= _STREAMED_JOB_BYTES
        if is_streamed and not to_device:  # Read in order, as a load does from its frames.
            order = pieces.device.argsort()
            pieces = Pieces(*(column[order] for column in pieces))
        self._copy_pieces(*pieces.oriented(to_device), is_streamed, to_device)
