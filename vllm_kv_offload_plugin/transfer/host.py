"""The handler for engines whose KV cache is in host memory."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from .handler import Copy
from .lanes import LaneHandler
from .pages import DevicePages
from .pieces import PieceMap
from .pool import HostPool


@cache
def _compile_copier() -> Callable[..., None]:
    """A loop of `memmove` that drops the GIL once for the whole job.

    Taking it back after each piece could cost a switch interval each time.
    """
    import numba  # vLLM brings it.

    address = ctypes.c_int64
    memmove = ctypes.CFUNCTYPE(None, address, address, address)(("memmove", ctypes.CDLL(None)))

    @numba.njit("void(int64[::1], int64[::1], int64[::1])", nogil=True)
    def copy_pieces(targets: Any, sources: Any, sizes: Any) -> None:
        for piece in range(len(sizes)):
            memmove(targets[piece], sources[piece], sizes[piece])

    return copy_pieces  # type: ignore[no-any-return]


class HostHandler(LaneHandler):
    def __init__(self, pages: DevicePages, pool: HostPool) -> None:
        self._copy_pieces = _compile_copier()
        self._map = PieceMap(pages, pool)
        super().__init__(pages, pool)

    def _copy(self, copies: Sequence[Copy], fence: None, to_device: bool) -> None:
        self._copy_pieces(*self._map.pieces(copies).oriented(to_device))
