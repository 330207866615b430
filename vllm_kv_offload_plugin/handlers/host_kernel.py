"""A copy loop for many pieces, compiled at start by numba, which vLLM brings.

It drops the GIL once for the whole job: taking it back after each piece could cost a switch
interval each time. And it can write past the CPU's caches, which spares reading each line first.
`memmove` does that only for pieces of many megabytes.
"""

import ctypes
from collections.abc import Callable
from functools import cache
from typing import Any

_LINE = 64
# The CPU's own prefetcher stops at each page's end, and can't know where the next piece starts.
_AHEAD = 2048
_PAGE, _PAGES_AHEAD = 4096, 16


def _intrinsics() -> tuple[Any, ...]:
    from llvmlite import ir
    from numba import extending, types

    def stream_line(context: Any, target: Any, source: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            line = ir.VectorType(ir.IntType(64), _LINE // 8).as_pointer()
            to, from_ = (builder.inttoptr(address, line) for address in arguments)
            store = builder.store(builder.load(from_, align=1), to, align=_LINE)
            store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

        return types.void(types.int64, types.int64), generate

    def prefetch(context: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
            kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
            call = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
            is_write, locality, is_data = flag(0), flag(2), flag(1)
            builder.call(
                call, [builder.inttoptr(arguments[0], pointer), is_write, locality, is_data]
            )

        return types.void(types.int64), generate

    def fence(context: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
            builder.fence("seq_cst")

        return types.void(), generate

    return tuple(map(extending.intrinsic, (stream_line, prefetch, fence)))


@cache
def compile_copier() -> Callable[..., None]:
    """Returns `copy(targets, sources, sizes, past_caches, from_pool)`."""
    import numba

    address = ctypes.c_int64
    memmove = ctypes.CFUNCTYPE(None, address, address, address)(("memmove", ctypes.CDLL(None)))
    stream_line, prefetch, fence = _intrinsics()

    @numba.njit("void(int64[::1], int64[::1], int64[::1], boolean, boolean)", nogil=True)
    def copy(targets: Any, sources: Any, sizes: Any, past_caches: bool, from_pool: bool) -> None:
        for piece in range(len(sizes)):
            target, source, size = targets[piece], sources[piece], sizes[piece]
            done = min(-target % _LINE, size) if past_caches else size
            memmove(target, source, done)
            after = min(piece + 1, len(sizes) - 1)
            following = sources[after]
            # Unlike the pool, the cache may lie in small pages. Have the next ones looked up.
            for offset in range(
                0, 0 if from_pool else min(sizes[after], _PAGES_AHEAD * _PAGE), _PAGE
            ):
                prefetch(following + offset)
            while size - done >= _LINE:
                ahead = done + _AHEAD
                prefetch(source + ahead if ahead < size else following + ahead - size)
                stream_line(target + done, source + done)
                done += _LINE
            memmove(target + done, source + done, size - done)
        fence()  # Such writes are not ordered with the report that follows.

    return copy  # type: ignore[no-any-return]
