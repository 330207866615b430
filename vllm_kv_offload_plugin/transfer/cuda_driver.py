"""The CUDA driver calls that torch does not offer."""

import ctypes
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

# The call lost an argument in 13.0. Asking for that version fixes its signature:
# (dsts, srcs, sizes, count, attrs, attrsIdxs, numAttrs, hStream).
_BATCH_CALL_VERSION = 13000
_POINTER, _COUNT = ctypes.c_void_p, ctypes.c_size_t
BatchCall = ctypes.CFUNCTYPE(
    ctypes.c_int, _POINTER, _POINTER, _POINTER, _COUNT, _POINTER, _POINTER, _COUNT, _POINTER
)


class DriverError(RuntimeError):
    pass


def _checked(call: str, status: Any, *values: Any) -> tuple[Any, ...]:
    if int(status):
        raise DriverError(f"{call} failed with {driver.CUresult(int(status)).name}")
    return values


def pin(address: int, size: int) -> bool:
    """Page-lock a range. Returns whether kernels can read it at its host address."""
    flags = driver.CU_MEMHOSTREGISTER_PORTABLE | driver.CU_MEMHOSTREGISTER_DEVICEMAP
    _checked("cuMemHostRegister", *driver.cuMemHostRegister(address, size, flags))
    status, device_address = driver.cuMemHostGetDevicePointer(address, 0)
    return not int(status) and int(device_address) == address


def unpin(address: int) -> None:
    driver.cuMemHostUnregister(address)  # It fails only if the context is gone, pins and all.


class BatchCopier:
    """`cuMemcpyBatchAsync`, called by address.

    The binding's own wrapper takes lists, and converts each item while it holds the GIL. A long
    prompt has hundreds of thousands of pieces, so the arrays are passed as they are instead.
    """

    def __init__(self) -> None:
        status, address, _ = driver.cuGetProcAddress(b"cuMemcpyBatchAsync", _BATCH_CALL_VERSION, 0)
        if int(status) or not address:
            raise DriverError("this driver has no cuMemcpyBatchAsync; it needs CUDA 13.0 or later")
        self._call = BatchCall(int(address))
        self._attributes = driver.CUmemcpyAttributes()
        order = driver.CUmemcpySrcAccessOrder.CU_MEMCPY_SRC_ACCESS_ORDER_STREAM
        self._attributes.srcAccessOrder = order
        self._attributes.flags = int(
            driver.CUmemcpyFlags.CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE
        )
        self._first_copy_of_attributes = _COUNT(0)

    def __call__(
        self,
        targets: NDArray[np.int64],
        sources: NDArray[np.int64],
        sizes: NDArray[np.int64],
        stream: int,
    ) -> None:
        status = self._call(
            targets.ctypes.data,
            sources.ctypes.data,
            sizes.ctypes.data,
            len(sizes),
            self._attributes.getPtr(),
            ctypes.addressof(self._first_copy_of_attributes),
            1,
            stream,
        )
        _checked("cuMemcpyBatchAsync", status)
