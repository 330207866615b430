"""Adds up the CPU time inside a connector's hooks."""

import inspect
import pickle
import time
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

_MESSAGES = ("build_connector_meta", "build_connector_worker_meta")


class Meter:
    """Wraps each hook of each half. Its own cost, about a microsecond a call, is included."""

    def __init__(self, halves: Mapping[str, Any]) -> None:
        from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1

        self.totals: Counter[str] = Counter()
        self.calls: Counter[str] = Counter()
        self.by_step: Counter[int] = Counter()
        """The scheduler's time, without that for requests' arrival."""
        self._inside = False
        hooks = [n for n, f in vars(KVConnectorBase_V1).items() if inspect.isfunction(f)]
        for half, connector in halves.items():
            for name in (*hooks, "request_finished_all_groups"):
                if not name.startswith("_"):
                    setattr(connector, name, self._timed(half, name, getattr(connector, name)))

    def clear(self) -> None:
        self.totals.clear()
        self.calls.clear()
        self.by_step.clear()

    def _timed(self, half: str, name: str, hook: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return hook(*args, **kwargs)
            self._inside = True
            started = time.thread_time_ns()
            result = hook(*args, **kwargs)
            if name == "take_events":
                result = list(result)
            elapsed = time.thread_time_ns() - started
            self._inside = False
            self.totals[half] += elapsed / 1000
            self.calls[name] += 1
            if half == "scheduler" and name != "on_new_request":
                self.by_step[self.totals["steps"]] += elapsed / 1000
            self.totals["steps"] += name == _MESSAGES[0]
            if name in _MESSAGES and result is not None:
                self.totals["bytes"] += len(pickle.dumps(result, pickle.HIGHEST_PROTOCOL))
            return result

        return timed
