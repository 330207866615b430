"""The calls to NVIDIA's and AMD's drivers that torch does not offer.

They go through ctypes, since `cuda.bindings` knows one version of one vendor's driver, and takes
lists, which it converts item by item while it holds the GIL.
"""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from ..pieces import Pieces

# These constants have the same values in both vendors' headers.
_PORTABLE_AND_MAPPED = 3
_NON_BLOCKING = 1
_RELAXED_CAPTURE = 2

# Longer batches have faulted GPUs of both vendors, in vLLM's own connector.
_LONGEST_BATCH = 8192

_COPY = (c_size_t,) * 4  # Target, source, size and stream, as numbers, which numba can pass.
# Targets, sources, sizes and their count; attributes, where each first applies, and their count.
_BATCH = (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_void_p, c_size_t)
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "pin": (c_void_p, c_size_t, c_uint),
    "unpin": (c_void_p,),
    "device_address": (c_void_p, c_void_p, c_uint),
    "create_stream": (c_void_p, c_uint),
    "destroy_stream": (c_void_p,),
    "swap_capture_mode": (c_void_p,),
    "load": _COPY,
    "store": _COPY,
}


class DriverError(RuntimeError):
    pass


class Driver(ABC):
    """Each call needs the device to be the calling thread's current one."""

    names: ClassVar[dict[str, str]]
    """The vendor's name for each of `_ARGUMENTS`."""
    runs_kernel: ClassVar[bool]
    """Whether our Triton kernel may touch pinned host memory."""

    def __init__(self, library: Any) -> None:
        self._library = library
        self._calls = {job: self._bind(name, *_ARGUMENTS[job]) for job, name in self.names.items()}
        self.batch_call: str | None = None
        """The name of the call that copies many pieces at once, if this driver has one."""

    def _bind(self, name: str, *arguments: Any, result: Any = c_int) -> Any:
        address = ctypes.cast(getattr(self._library, name), c_void_p).value or 0
        return ctypes.CFUNCTYPE(result, *arguments)(address)

    @abstractmethod
    def _explain(self, status: int) -> str: ...

    @abstractmethod
    def _copy_batch(self, targets: Any, sources: Any, sizes: Any, stream: int) -> int: ...

    def _check(self, name: str, status: int) -> None:
        if status:
            raise DriverError(f"{name} failed with {self._explain(status)}")

    def _call(self, job: str, *arguments: Any) -> None:
        self._check(self.names[job], self._calls[job](*arguments))

    def pin(self, address: int, size: int) -> bool:
        """Page-lock a range. Returns whether our kernel can reach it at its host address."""
        self._call("pin", address, size, _PORTABLE_AND_MAPPED)
        mapped = c_void_p()
        return (
            self.runs_kernel
            and not self._calls["device_address"](byref(mapped), address, 0)
            and mapped.value == address
        )

    def unpin(self, address: int) -> None:
        self._calls["unpin"](address)  # It fails only if the context is gone, pins and all.

    def create_stream(self) -> int:
        """torch's streams come from a small pool, so a graph might be captured on one of ours."""
        stream = c_void_p()
        self._call("create_stream", byref(stream), _NON_BLOCKING)
        return stream.value or 0

    def destroy_stream(self, stream: int) -> None:
        self._calls["destroy_stream"](stream)

    @contextmanager
    def sparing_captures(self) -> Iterator[None]:
        """By default, a thread that waits, pins or allocates ruins another's graph capture."""
        mode = c_int(_RELAXED_CAPTURE)
        self._call("swap_capture_mode", byref(mode))
        try:
            yield
        finally:
            self._calls["swap_capture_mode"](byref(mode))

    def copy(self, pieces: Pieces, stream: int, to_device: bool) -> None:
        """Enqueue the pieces. The driver may copy them in any order."""
        targets, sources, sizes = map(np.ascontiguousarray, pieces.oriented(to_device))
        if self.batch_call:
            for first in range(0, len(sizes), _LONGEST_BATCH):
                part = slice(first, first + _LONGEST_BATCH)
                status = self._copy_batch(targets[part], sources[part], sizes[part], stream)
                self._check(self.batch_call, status)
            return
        job = "load" if to_device else "store"
        status = _compile_loop()(self._calls[job], targets, sources, sizes, stream)
        self._check(self.names[job], status)

    def prepare(self, stream: int) -> None:
        """Compile now whatever `copy` needs."""
        if not self.batch_call:
            self.copy(Pieces(*np.zeros((3, 0), np.int64)), stream, to_device=True)


class _CopyAttributes(ctypes.Structure):
    """`CUmemcpyAttributes`."""

    _fields_ = (("order", c_int), ("location_hints", c_int * 4), ("flags", c_uint))


class NvidiaDriver(Driver):
    names: ClassVar = {
        "pin": "cuMemHostRegister_v2",
        "unpin": "cuMemHostUnregister",
        "device_address": "cuMemHostGetDevicePointer_v2",
        "create_stream": "cuStreamCreate",
        "destroy_stream": "cuStreamDestroy_v2",
        "swap_capture_mode": "cuThreadExchangeStreamCaptureMode",
        "load": "cuMemcpyHtoDAsync_v2",
        "store": "cuMemcpyDtoHAsync_v2",
    }
    runs_kernel = True

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        # Read the sources in stream order, and prefer copy engines, which leave the model alone.
        self._attributes = _CopyAttributes(order=1, flags=1)
        # The call came with CUDA 12.8. In 13.0 it lost an argument, the index of a failed copy.
        for name, failed in (("cuMemcpyBatchAsync_v2", ()), ("cuMemcpyBatchAsync", (c_void_p,))):
            if hasattr(library, name):
                self.batch_call, self._reports_index = name, bool(failed)
                self._batch = self._bind(name, *_BATCH, *failed, c_void_p)
                break

    def _explain(self, status: int) -> str:
        name = c_char_p()
        self._bind("cuGetErrorName", c_int, c_void_p)(status, byref(name))
        return (name.value or b"error %d" % status).decode()

    def _copy_batch(self, targets: Any, sources: Any, sizes: Any, stream: int) -> int:
        arrays = (column.ctypes.data for column in (targets, sources, sizes))
        attributes = byref(self._attributes), byref(c_size_t(0)), 1
        failed = [byref(c_size_t())] * self._reports_index
        return int(self._batch(*arrays, len(sizes), *attributes, *failed, stream))


class AmdDriver(Driver):
    names: ClassVar = {
        "pin": "hipHostRegister",
        "unpin": "hipHostUnregister",
        "device_address": "hipHostGetDevicePointer",
        "create_stream": "hipStreamCreateWithFlags",
        "destroy_stream": "hipStreamDestroy",
        "swap_capture_mode": "hipThreadExchangeStreamCaptureMode",
        "load": "hipMemcpyHtoDAsync",
        "store": "hipMemcpyDtoHAsync",
    }
    runs_kernel = False
    # ROCm 7.1. Earlier releases may export the batch call, but only as a stub.
    _FIRST_WITH_BATCHES = 70_100_000

    def __init__(self, library: Any) -> None:
        super().__init__(library)
        version = c_int()
        self._bind("hipRuntimeGetVersion", c_void_p)(byref(version))
        if version.value >= self._FIRST_WITH_BATCHES and hasattr(library, "hipMemcpyBatchAsync"):
            self.batch_call = "hipMemcpyBatchAsync"
            self._batch = self._bind(self.batch_call, *_BATCH, c_void_p, c_void_p)

    def _explain(self, status: int) -> str:
        self._bind("hipGetLastError")()  # Clears it, or torch's next check would raise it.
        return str(self._bind("hipGetErrorName", c_int, result=c_char_p)(status).decode())

    def _copy_batch(self, targets: Any, sources: Any, sizes: Any, stream: int) -> int:
        arrays = (column.ctypes.data for column in (targets, sources, sizes))
        return int(self._batch(*arrays, len(sizes), None, None, 0, byref(c_size_t()), stream))


@cache
def _compile_loop() -> Callable[..., int]:
    """One call for each piece. In Python, each would have to take the GIL from the model."""
    import numba

    @numba.njit(nogil=True)
    def copy_each(call: Any, targets: Any, sources: Any, sizes: Any, stream: int) -> int:
        for piece in range(len(sizes)):
            status: int = call(targets[piece], sources[piece], sizes[piece], stream)
            if status:
                return status
        return 0

    return copy_each  # type: ignore[no-any-return]


def open_driver() -> Driver:
    if not torch.version.hip:
        return NvidiaDriver(ctypes.CDLL("libcuda.so.1"))
    # torch may bring a runtime of its own, and a second one would not know its memory.
    mappings = Path("/proc/self/maps").read_text().splitlines()
    loaded = (line.split(maxsplit=5)[-1] for line in mappings if "libamdhip64" in line)
    return AmdDriver(ctypes.CDLL(next(loaded, "libamdhip64.so")))
