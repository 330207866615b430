"""How long other threads keep a busy Python thread from running."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def _seconds_asleep() -> float:
    """Up to a constant: the time in which this thread neither ran nor waited for a core."""
    queued_ns = int(Path("/proc/thread-self/schedstat").read_text().split()[1])
    return time.perf_counter() - time.thread_time() - queued_ns / 1e9


def seconds_held(work: Callable[[], object]) -> float:
    """This thread only computes while `work` runs, so it sleeps only for the GIL."""
    with ThreadPoolExecutor(1) as threads:
        before, running = _seconds_asleep(), threads.submit(work)
        while not running.done():
            sum(range(100))
        held = _seconds_asleep() - before
    running.result()
    return held
