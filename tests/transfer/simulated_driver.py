"""A CUDA driver that delays and reorders whatever no event orders. Its device is host memory.

It enforces what NVIDIA's reference asks of each call, and notes what is broken in `violations`.
"""

import ctypes
import random
import threading
from collections import deque
from contextlib import contextmanager
from itertools import count

import numpy as np
import torch
from cuda.bindings import driver
from triton.runtime.interpreter import InterpretedFunction

from vllm_kv_offload_plugin.transfer import cuda_driver, gather_kernel

SUCCESS = driver.CUresult.CUDA_SUCCESS


class SimulatedDriver:
    def __init__(self, mocker, seed=0):
        self.rng = random.Random(seed)
        self.lock = threading.RLock()
        self.streams = {}
        self.handles = count()
        self.compute = self.new_stream()  # Handle 0: the legacy default stream.
        self.local = threading.local()
        self.pinned = {}
        self.pin_limit = float("inf")
        self.has_batch_call = True
        self.batch_status = 0
        # An H100's: the batch call has a cost for each piece, and the kernel a lower top rate.
        self.batch_piece_s, self.batch_rate, self.kernel_rate = 1e-7, 52e9, 44e9
        self.batches, self.launches, self.violations = [], [], []
        self._callback = cuda_driver.BatchCall(self._batch)
        self._kernel = InterpretedFunction(gather_kernel.gather.fn)
        mocker.patch.multiple(
            torch.cuda,
            set_device=lambda device: setattr(self.local, "has_context", True),
            Stream=lambda device: self.new_stream(),
            Event=lambda **options: _Event(self, **options),
            current_stream=lambda device=None: self.current_stream(),
            stream=self._on_stream,
        )
        mocker.patch.multiple(
            driver,
            cuGetProcAddress=self._get_proc_address,
            cuMemHostRegister=self._register,
            cuMemHostUnregister=lambda address: (SUCCESS,) if self.pinned.pop(address) else None,
            cuMemHostGetDevicePointer=lambda address, flags: (SUCCESS, driver.CUdeviceptr(address)),
        )
        mocker.patch.object(gather_kernel, "gather", self)

    def new_stream(self):
        stream = _Stream(next(self.handles))
        self.streams[stream.cuda_stream] = stream
        return stream

    def current_stream(self):
        return getattr(self.local, "stream", None) or self.compute

    @contextmanager
    def _on_stream(self, stream):
        self.local.stream = stream
        yield
        self.local.stream = None

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)

    def run_until(self, is_done):
        """Compute runs only when nothing else can, which is when a missing wait shows."""
        while not is_done():
            with self.lock:
                ready = [s for s in self.streams.values() if s.queue and s.queue[0][0]()]
                others = [stream for stream in ready if stream is not self.compute]
                if ready:
                    self.rng.choice(others or ready).queue.popleft()[1]()

    def _get_proc_address(self, symbol, version, flags):
        self.require((symbol, version, flags) == (b"cuMemcpyBatchAsync", 13000, 0), "ABI")
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        return SUCCESS, address if self.has_batch_call else 0, None

    def _register(self, address, size, flags):
        self.require(getattr(self.local, "has_context", False), "no current context")
        self.require(flags & driver.CU_MEMHOSTREGISTER_DEVICEMAP, "not mapped for kernels")
        self.require(address % 4096 == 0, "a page would be registered twice")
        if sum(self.pinned.values()) + size > self.pin_limit:
            return (driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
        self.pinned[address] = size
        return (SUCCESS,)

    def _in_one_pinned_range(self, address, size):
        return any(a <= address and address + size <= a + n for a, n in self.pinned.items())

    def _batch(self, targets, sources, sizes, count, attrs, firsts, attr_count, handle):
        def words(address, length):
            return list((ctypes.c_uint64 * length).from_address(address))

        order = driver.CUmemcpyAttributes(_ptr=attrs).srcAccessOrder
        self.require(getattr(self.local, "has_context", False), "no current context")
        self.require(handle, "the legacy default stream")
        self.require(0 < attr_count <= count and words(firsts, attr_count) == [0], "attrsIdxs")
        self.require(int(order) == 1, "sources must be read in stream order")
        copies = list(zip(*(words(a, count) for a in (targets, sources, sizes)), strict=True))
        for target, source, size in copies:
            pinned = self._in_one_pinned_range(target, size) or self._in_one_pinned_range(
                source, size
            )
            self.require(pinned, "a copy spans two pinned ranges, or none")
        self.batches.append(count)
        with self.lock:
            self.rng.shuffle(copies)
            for copy in copies:
                self.streams[handle].enqueue(lambda copy=copy: ctypes.memmove(*copy))
                self.streams[handle].seconds += self.batch_piece_s + copy[2] / self.batch_rate
        return self.batch_status

    def __getitem__(self, grid):
        """Stands in for the kernel: runs it in Triton's interpreter when its turn comes."""

        def launch(table, count, **constants):
            for _, source, words in np.asarray(table).tolist():
                self.require(self._in_one_pinned_range(source, 8 * words), "unpinned read")
                self.current_stream().seconds += 8 * words / self.kernel_rate
            self.launches.append(count)
            self.current_stream().enqueue(lambda: self._kernel[grid](table, count, **constants))

        return launch


class _Stream:
    def __init__(self, handle):
        self.cuda_stream = handle
        self.queue = deque()
        self.seconds = 0.0

    def synchronize(self):
        assert not self.queue

    def enqueue(self, action, is_ready=lambda: True):
        self.queue.append((is_ready, action))

    def wait_event(self, event):
        self.enqueue(lambda: None, lambda: event.done)


class _Event:
    def __init__(self, simulated, enable_timing=False, blocking=False):
        self.simulated, self.enable_timing = simulated, enable_timing
        self.done = True  # As in CUDA, one that was never recorded holds nothing up.

    def record(self, stream):
        self.done, self.seconds = False, stream.seconds
        stream.enqueue(lambda: setattr(self, "done", True))

    def synchronize(self):
        self.simulated.run_until(lambda: self.done)

    def elapsed_time(self, end):
        self.simulated.require(self.enable_timing and end.enable_timing, "untimed event")
        self.simulated.require(self.done and end.done, "timing of an unfinished event")
        return 1000 * (end.seconds - self.seconds)
