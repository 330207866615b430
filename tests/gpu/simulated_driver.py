"""NVIDIA's and AMD's libraries, as C functions that act on a `SimulatedGpu`.

Each enforces what its vendor's reference asks of the caller.
"""

import ctypes
import inspect

from vllm_kv_offload_plugin.handlers.cuda.driver import AmdDriver, NvidiaDriver

RELEASES = ("CUDA 13.0", "CUDA 12.8", "CUDA 12.4", "ROCm 7.1", "ROCm 6.4")
_ERRORS = {1: "INVALID_VALUE", 2: "OUT_OF_MEMORY", 801: "NOT_SUPPORTED"}
_LARGEST_PIN = 2 << 30  # As on Linux 6.11 to 6.13.


def _word(address):
    return ctypes.c_uint64.from_address(address)


class Library:
    def __init__(self, gpu, release):
        self._gpu, self._release = gpu, release
        self._names = {status: ctypes.c_char_p(name.encode()) for status, name in _ERRORS.items()}
        self._export(self._amd() if release.startswith("ROCm") else self._nvidia())

    def open_driver(self):
        return (AmdDriver if self._release.startswith("ROCm") else NvidiaDriver)(self)

    def _export(self, functions):
        for name, function in functions.items():
            arguments = [ctypes.c_uint64] * len(inspect.signature(function).parameters)
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_uint64, *arguments)(function))

    def _nvidia(self):
        def batch_v2(targets, sources, sizes, count, attrs, firsts, attr_count, stream):
            order, *_, flags = (ctypes.c_int * 6).from_address(attrs)
            self._gpu.require(attr_count == 1 and not _word(firsts).value, "attrsIdxs")
            self._gpu.require(order == 1, "sources must be read in stream order")
            self._gpu.require(flags == 1, "copy engines must be preferred")
            self._gpu.require(count, "an empty batch")
            return self._batch(targets, sources, sizes, count, stream)

        def batch(targets, sources, sizes, count, attrs, firsts, attr_count, failed, stream):
            _word(failed).value = 0
            return batch_v2(targets, sources, sizes, count, attrs, firsts, attr_count, stream)

        def error_name(status, name):
            _word(name).value = self._error_name(status)
            return 0

        batches = {
            "CUDA 13.0": {"cuMemcpyBatchAsync": batch, "cuMemcpyBatchAsync_v2": batch_v2},
            "CUDA 12.8": {"cuMemcpyBatchAsync": batch},
        }
        return batches.get(self._release, {}) | {
            "cuMemHostRegister_v2": self._register,
            "cuMemHostUnregister": self._unregister,
            "cuMemHostGetDevicePointer_v2": self._device_pointer,
            "cuStreamCreate": self._create_stream,
            "cuStreamDestroy_v2": self._destroy_stream,
            "cuThreadExchangeStreamCaptureMode": self._exchange_mode,
            "cuMemcpyHtoDAsync_v2": self._load,
            "cuMemcpyDtoHAsync_v2": self._store,
            "cuGetErrorName": error_name,
        }

    def _amd(self):
        def batch(targets, sources, sizes, count, attrs, firsts, attr_count, failed, stream):
            self._gpu.require(self._release == "ROCm 7.1", "the batch call is a stub")
            self._gpu.require(not attr_count, "attributes, which fault")
            _word(failed).value = 0
            return self._batch(targets, sources, sizes, count, stream)

        def version(target):
            major, minor = map(int, self._release.split()[1].split("."))
            ctypes.c_int.from_address(target).value = major * 10_000_000 + minor * 100_000
            return 0

        return {
            "hipHostRegister": self._register,
            "hipHostUnregister": self._unregister,
            "hipHostGetDevicePointer": self._device_pointer,
            "hipStreamCreateWithFlags": self._create_stream,
            "hipStreamDestroy": self._destroy_stream,
            "hipThreadExchangeStreamCaptureMode": self._exchange_mode,
            "hipMemcpyHtoDAsync": self._load,
            "hipMemcpyDtoHAsync": self._store,
            "hipMemcpyBatchAsync": batch,
            "hipRuntimeGetVersion": version,
            "hipGetLastError": lambda: 0,
            "hipGetErrorName": self._error_name,
        }

    def _error_name(self, status):
        return ctypes.cast(self._names[status], ctypes.c_void_p).value

    def _register(self, address, size, flags):
        gpu = self._gpu
        gpu.require_context()
        gpu.require_no_capture("pinning")
        gpu.require(flags == 3, "not portable, or not mapped for kernels")
        overlaps = any(a < address + size and address < a + n for a, n in gpu.pinned.copy().items())
        gpu.require(address % 4096 == 0 and not overlaps, "a page would be registered twice")
        if size > _LARGEST_PIN:
            return 1
        if sum(gpu.pinned.values()) + size > gpu.pin_limit:
            return 2
        gpu.pinned[address] = size
        return 0

    def _unregister(self, address):
        self._gpu.require_no_capture("unpinning")
        self._gpu.require(self._gpu.pinned.pop(address, None), "not registered")
        return 0

    def _device_pointer(self, target, address, flags):
        _word(target).value = address
        return 0

    def _create_stream(self, target, flags):
        self._gpu.require_context()
        self._gpu.require(flags == 1, "a stream that the default stream would wait for")
        _word(target).value = self._gpu.new_stream().cuda_stream
        return 0

    def _destroy_stream(self, handle):
        self._gpu.require(not self._gpu.streams.pop(handle).queue, "a stream with work left")
        return 0

    def _exchange_mode(self, address):
        mode, thread = ctypes.c_int.from_address(address), self._gpu.thread
        mode.value, thread.capture_mode = thread.capture_mode, mode.value
        return 0

    def _load(self, target, source, size, stream):
        self._gpu.require(self._gpu.is_pinned(source, size), "the source is no pinned host memory")
        return self._gpu.copy([(target, source, size)], stream, self._gpu.call_s)

    def _store(self, target, source, size, stream):
        self._gpu.require(self._gpu.is_pinned(target, size), "the target is no pinned host memory")
        return self._gpu.copy([(target, source, size)], stream, self._gpu.call_s)

    def _batch(self, targets, sources, sizes, count, stream):
        self._gpu.require(count <= 8192, "a batch so long that it faults")
        columns = [(ctypes.c_uint64 * count).from_address(a) for a in (targets, sources, sizes)]
        return self._gpu.copy(list(zip(*columns, strict=True)), stream, self._gpu.batch_piece_s)
