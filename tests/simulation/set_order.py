"""Takes chance out of the order of sets, so that code which depends on it fails every time."""

import inspect
import sys
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch


@cache
def _hashed_by_address():
    modules = [m for name, m in sys.modules.items() if name.startswith("vllm_kv_offload_plugin")]
    return [
        cls
        for module in modules
        for cls in vars(module).values()
        if inspect.isclass(cls) and cls.__module__ == module.__name__
        if cls.__hash__ is object.__hash__
    ]


@contextmanager
def sets_ordered(oldest_first):
    numbers, alive = {}, []

    def number_of(item):
        if id(item) not in numbers:
            numbers[id(item)] = len(alive) if oldest_first else sys.maxsize - len(alive)
            alive.append(item)  # Or its address would be used again.
        return numbers[id(item)]

    with ExitStack() as stack:
        for cls in _hashed_by_address():
            stack.enter_context(patch.object(cls, "__hash__", number_of))
        yield
