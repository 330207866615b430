"""A GPU that delays and reorders whatever no event orders. Its memory is the host's."""

import ctypes
import random
import threading
import time
from collections import deque
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace
from unittest.mock import patch

import torch
from triton import knobs
from triton.runtime.interpreter import InterpretedFunction

from vllm_kv_offload_plugin.handlers.cuda import gather_kernel, handler

from .simulated_driver import RELEASES, Library

_RELAXED = 2


class _Thread(threading.local):
    has_context = is_capturing = False
    capture_mode = 0
    stream = None


class SimulatedGpu:
    """Notes each broken rule of CUDA's in `violations`."""

    device = torch.device("cpu")

    def __init__(self, release=RELEASES[0], longest_delay_s=0.0):
        self.library = Library(self, release)
        self.longest_delay_s = longest_delay_s
        self.rng = random.Random(0)
        self.lock = threading.RLock()
        self.thread = _Thread()
        self.streams, self._handles = {}, count()
        self.compute = self.new_stream()  # Handle 0: the legacy default stream.
        self.pinned, self.pin_limit = {}, float("inf")
        self.copy_status = 0
        self.interprets_kernel = False
        """Whether the kernel's own code runs, in Triton's slow interpreter."""
        # An H100's: the driver has a cost for each piece, and the kernel a lower top rate.
        self.batch_piece_s, self.call_s, self.copy_rate, self.kernel_rate = 1e-7, 2e-6, 52e9, 44e9
        self.calls, self.launches, self.violations = [], [], []
        """How many pieces each call to the driver, and each launch of the kernel, has copied."""
        self.copied_bytes = 0
        """By the driver and the kernel, without the kernel's tables."""
        self._captured = None
        self._is_compiled = False
        self._kernel = InterpretedFunction(gather_kernel.gather.fn)

    @contextmanager
    def installed(self):
        runtime = SimpleNamespace(
            set_device=lambda device: setattr(self.thread, "has_context", True),
            ExternalStream=lambda handle, device: self.streams[handle],
            Event=lambda **options: _Event(self, **options),
            current_stream=lambda device=None: self.thread.stream or self.compute,
            is_current_stream_capturing=lambda: self.thread.is_capturing,
            stream=self._on_stream,
        )
        with ExitStack() as stack:
            stack.enter_context(
                patch.multiple(handler, runtime=runtime, open_driver=self.library.open_driver)
            )
            stack.enter_context(patch.object(gather_kernel, "gather", self))
            yield self

    # What a test does with any GPU. See `RealGpu`.

    def enqueue(self, action):
        (self.compute.enqueue if self._captured is None else self._captured.append)(action)

    def keep_busy(self):
        """The model's stream runs only when no other can, which is when a missing wait shows."""

    def synchronize(self):
        self.run_until(lambda: not self.compute.queue)

    @contextmanager
    def capturing(self):
        self._captured = actions = []
        self.thread.is_capturing = True
        yield SimpleNamespace(replay=lambda: [self.enqueue(action) for action in actions])
        self._captured, self.thread.is_capturing = None, False

    # What the driver does with it.

    def require(self, condition, rule):
        if not condition:
            self.violations.append(rule)

    def require_context(self):
        self.require(self.thread.has_context, "no current context")

    def require_no_capture(self, what):
        is_safe = self._captured is None or self.thread.capture_mode == _RELAXED
        self.require(is_safe, f"{what} has ruined a capture")

    def is_pinned(self, address, size):
        return any(a <= address and address + size <= a + n for a, n in self.pinned.copy().items())

    def new_stream(self):
        stream = _Stream(self, next(self._handles))
        self.streams[stream.cuda_stream] = stream
        return stream

    def copy(self, pieces, handle, piece_s):
        self.require_context()
        self.require(handle, "the legacy default stream")
        self.calls.append(len(pieces))
        self.copied_bytes += sum(piece[2] for piece in pieces)
        self._enqueue_copies(pieces, self.streams[handle])
        self.streams[handle].seconds += sum(piece_s + p[2] / self.copy_rate for p in pieces)
        return self.copy_status

    def _enqueue_copies(self, pieces, stream):
        self._require_pinned(pieces)
        with self.lock:
            self.rng.shuffle(pieces)
            for piece in pieces:
                stream.enqueue(lambda piece=piece: ctypes.memmove(*piece))

    def _require_pinned(self, pieces):
        for target, source, size in pieces:
            pinned = self.is_pinned(target, size) or self.is_pinned(source, size)
            self.require(pinned, "a copy spans two pinned ranges, or none")

    def run_once(self):
        with self.lock:
            ready = [s for s in [*self.streams.values()] if s.queue and s.queue[0][0]()]
            others = [stream for stream in ready if stream is not self.compute]
            if ready:
                self.rng.choice(others or ready).queue.popleft()[1]()

    def run_until(self, is_done):
        while not is_done():
            self.run_once()
            if self.longest_delay_s and self.rng.random() < 0.1:
                time.sleep(self.rng.random() * self.longest_delay_s)

    @contextmanager
    def _on_stream(self, stream):
        self.thread.stream = stream
        yield
        self.thread.stream = None

    def __getitem__(self, grid):
        """Stands in for the kernel, which reads its table only when its turn comes."""

        def launch(table, count, **constants):
            was_compiled, self._is_compiled = self._is_compiled, True
            if not was_compiled and (hook := knobs.runtime.jit_post_compile_hook):
                hook()
            stream = self.thread.stream
            self.launches.append(count)

            def run():
                pieces = [(to, from_, 8 * words) for to, from_, words in table[:count].tolist()]
                self._require_pinned(pieces)
                size = sum(piece[2] for piece in pieces)
                self.copied_bytes += size - table[:count].nbytes
                stream.seconds += size / self.kernel_rate
                if self.interprets_kernel:
                    self._kernel[grid](table, count, **constants)
                    return
                for piece in self.rng.sample(pieces, count):
                    ctypes.memmove(*piece)

            stream.enqueue(run)

        return launch


class _Stream:
    def __init__(self, gpu, handle):
        self.gpu = gpu
        self.cuda_stream = handle
        self.queue = deque()
        self.seconds = 0.0

    def enqueue(self, action, is_ready=lambda: True):
        self.queue.append((is_ready, action))

    def synchronize(self):
        self.gpu.run_until(lambda: not self.queue)

    def wait_event(self, event):
        self.enqueue(lambda: None, lambda: event.done)


class _Event:
    def __init__(self, gpu, enable_timing=False, blocking=False):
        self.gpu, self.enable_timing = gpu, enable_timing
        self.done = True  # As in CUDA, one that was never recorded holds nothing up.

    def record(self, stream):
        self.gpu.require(not self.gpu.thread.is_capturing, "an event became part of a graph")
        self.done, self.stream = False, stream
        self.seconds = stream.seconds
        stream.enqueue(lambda: setattr(self, "done", True))

    def synchronize(self):
        self.gpu.require_no_capture("a wait")
        self.gpu.run_until(lambda: self.done)
        self.seconds = self.stream.seconds

    def query(self):
        self.gpu.run_once()
        return self.done

    def elapsed_time(self, end):
        self.gpu.require(self.enable_timing and end.enable_timing, "untimed event")
        self.gpu.require(self.done and end.done, "timing of an unfinished event")
        return 1000 * (end.seconds - self.seconds)
