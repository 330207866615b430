"""The machine's GPU, or a simulated one where it has none."""

from contextlib import contextmanager

import torch

from .simulated_gpu import SimulatedGpu

IS_REAL = torch.cuda.is_available()
_BUSY_CYCLES = 100_000_000


class RealGpu:
    device = torch.device("cuda", 0)

    def enqueue(self, action):
        """Put torch calls on the model's stream."""
        action()

    def keep_busy(self):
        """Hold up the model's stream, so that a copy which does not wait for it overtakes it."""
        torch.cuda._sleep(_BUSY_CYCLES)

    def synchronize(self):
        torch.cuda.synchronize()

    @contextmanager
    def capturing(self):
        """Capture what is enqueued, in the strictest mode, as vLLM does. Yields the graph."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="global"):
            yield graph


@contextmanager
def simulated(*args, **options):
    with SimulatedGpu(*args, **options).installed() as gpu:
        yield gpu
    assert gpu.violations == []
    assert (gpu.pinned, [*gpu.streams]) == ({}, [0]), "a pin or a stream was left behind"


@contextmanager
def any_gpu():
    if IS_REAL:
        yield RealGpu()
    else:
        with simulated() as gpu:
            yield gpu
