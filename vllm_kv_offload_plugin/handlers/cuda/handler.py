"""The handler for NVIDIA's GPUs, and for AMD's, which torch calls CUDA devices too."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import cuda as runtime

from ...logs import logger
from ...sizes import format_size
from ..handler import Copy
from ..lanes import LaneHandler
from ..pages import DevicePages
from ..pieces import PieceMap, Pieces
from ..pool import HostPool
from .driver import DriverError, open_driver
from .gather_kernel import Gatherer
from .trial import choose_gathered_groups


class CudaHandler(LaneHandler):
    """Loads and stores have a stream each, which waits for an event on the model's stream.

    So a store reads a block only after the kernel that writes it, and a load writes one only
    after earlier steps have read or zeroed it. The model's stream waits only for a load within
    its step. It is given any other loaded block once the load has been reported.
    """

    def __init__(self, pages: DevicePages, pool: HostPool) -> None:
        self.pages, self.pool = pages, pool
        self._driver = open_driver()
        self._map = PieceMap(pages, pool, pool.pin_bytes)
        self._pinned: set[int] = set()
        self._kernel_reaches_pool = True
        with self._on_device(), ExitStack() as resources:
            self._streams = []
            for _ in range(3):  # Stores, loads, and loads within a step.
                stream = self._driver.create_stream()
                resources.callback(self._driver.destroy_stream, stream)
                self._streams.append(runtime.ExternalStream(stream, pages.device))
            self._driver.prepare(stream)
            resources.callback(self._unpin)
            for span in pool.start_spans:
                self.pin(span)
            self._gatherers: dict[bool, Gatherer] = {}
            self._gathered_groups = [self._try_kernel(way, resources) for way in (False, True)]
            self._resources = resources.pop_all()
        super().__init__(pages, pool)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        runtime.set_device(self.pages.device)  # The driver's calls need its context.
        with self._driver.sparing_captures():
            yield

    def pin(self, span: range) -> None:
        for _ in self._pin_in_steps(span):
            pass

    def _pin_in_steps(self, span: range) -> Iterator[None]:
        pool, step = self.pool, self.pool.pin_bytes
        for start in range(span.start // step * step, span.stop, step):
            if start in self._pinned:
                continue
            try:
                with self._on_device():
                    is_mapped = self._driver.pin(pool.address + start, min(step, pool.size - start))
            except DriverError as error:
                raise DriverError(
                    f"pinning {format_size(pool.size)} of host memory failed ({error}). Lower "
                    "cpu_bytes_to_use, or raise the limit on locked memory (ulimit -l)"
                ) from error
            self._pinned.add(start)
            self._kernel_reaches_pool &= is_mapped
            yield

    def _unpin(self) -> None:
        while self._pinned:
            self._driver.unpin(self.pool.address + self._pinned.pop())

    def _try_kernel(self, to_device: bool, resources: ExitStack) -> set[int]:
        """The groups that the kernel is to copy this way."""
        # Stores are in no hurry, so they take multiprocessors only to avoid a call for each piece.
        if not self._kernel_reaches_pool or (self._driver.batch_call and not to_device):
            return set()

        def move(gathered: Pieces | None, batched: Pieces | None) -> float:
            return self._move(gathered, batched, self._fence(), to_device)

        try:
            self._gatherers[to_device] = Gatherer(self._driver, self.pages.device)
            resources.callback(self._gatherers[to_device].close)
            return choose_gathered_groups(self._map, self.pages.device, self.pool, move)
        except DriverError:
            raise
        except Exception as error:  # Triton needs a C compiler, for one.
            logger.warning("Small KV pages move without the kernel, whose trial failed: %r", error)
            return set()

    def _fence(self) -> runtime.Event:
        if runtime.is_current_stream_capturing():  # The event would draw our stream into it.
            raise DriverError("a copy can't start while a graph is being captured")
        event = runtime.Event()
        event.record(runtime.current_stream(self.pages.device))
        return event

    def _copy(self, copies: Sequence[Copy], fence: runtime.Event, to_device: bool) -> float:
        groups = self._gathered_groups[to_device] if self._kernel_reaches_pool else ()
        gathered = [copy for copy in copies if copy.group in groups]
        batched = [copy for copy in copies if copy.group not in groups]
        with self._on_device():
            return self._move(
                self._map.pieces(gathered) if gathered else None,
                self._map.pieces(batched) if batched else None,
                fence,
                to_device,
            )

    def _move(
        self, gathered: Pieces | None, batched: Pieces | None, fence: runtime.Event, to_device: bool
    ) -> float:
        """Returns the seconds that the device took."""
        stream = self._streams[to_device]
        start = runtime.Event(enable_timing=True)
        # A blocking event lets this thread sleep, where the default would spin on a core.
        end = runtime.Event(enable_timing=True, blocking=True)

        def wait() -> None:
            end.record(stream)
            end.synchronize()

        stream.wait_event(fence)
        start.record(stream)
        try:
            if batched:
                self._driver.copy(batched, stream.cuda_stream, to_device)
            for number, part in enumerate(_parts(gathered) if gathered else ()):
                if number:
                    wait()
                with runtime.stream(stream):
                    self._gatherers[to_device].launch(part, stream.cuda_stream, to_device)
        finally:
            wait()
        return float(start.elapsed_time(end)) / 1000

    def load_in_step(self, copies: Sequence[Copy]) -> Callable[[], float | None]:
        stream = self._streams[-1]  # Its own, or the model would wait for the long loads too.
        start, end = (runtime.Event(enable_timing=True) for _ in range(2))
        stream.wait_event(self._fence())
        start.record(stream)
        try:
            self._driver.copy(self._map.pieces(copies), stream.cuda_stream, to_device=True)
        except BaseException:
            end.record(stream)
            end.synchronize()
            raise
        end.record(stream)
        runtime.current_stream(self.pages.device).wait_event(end)
        return lambda: start.elapsed_time(end) / 1000 if end.query() else None

    def shutdown(self) -> None:
        super().shutdown()
        if not any(thread.is_alive() for thread in self._threads):
            with self._on_device():
                self._streams[-1].synchronize()
                self._resources.close()


def _parts(pieces: Pieces) -> Iterator[Pieces]:
    for first in range(0, len(pieces.sizes), Gatherer.capacity):
        yield Pieces(*(column[first : first + Gatherer.capacity] for column in pieces))
