"""One life of a helper process. Threads talk to it, so that the model's thread never waits."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from ...logs import logger
from .messages import Log, Start

_LAST_WORDS_S = 1.0


class Process:
    def __init__(self, start: Start, on_news: Callable[[], None]) -> None:
        ours, theirs = socket.socketpair()
        # It must find the modules that we do, and needs no threads for arithmetic.
        path = os.pathsep.join(map(os.path.abspath, sys.path))
        env = os.environ | {"PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"}
        with ours, theirs:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-m", str(__package__), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                env=env,
                pass_fds=(theirs.fileno(), start.pool_fd),
            )
            self._connection = Connection(ours.detach())
        self._on_news = on_news
        self.heard_at = time.monotonic()
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        """None comes last."""
        self._outbox: SimpleQueue[Any] = SimpleQueue()
        self._outbox.put([start])
        self._talker, self._listener = (
            threading.Thread(target=target, name="kv-offload-helper", daemon=True)
            for target in (self._talk, self._listen)
        )
        self._talker.start()
        self._listener.start()

    def send(self, messages: list[Any]) -> None:
        """Together, so that the keys which they share are sent once."""
        self._outbox.put(messages)

    def _talk(self) -> None:
        with suppress(OSError):
            for messages in iter(self._outbox.get, None):
                self._connection.send(messages)

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                messages, self.heard_at = self._connection.recv(), time.monotonic()
                for message in messages:
                    if isinstance(message, Log):
                        logger.log(message.level, "%s", message.text)
                    else:
                        self.inbox.put(message)
                if messages:
                    self._on_news()
        self._outbox.put(None)
        self._talker.join()
        self._connection.close()
        self.inbox.put(None)
        self._on_news()

    def end(self, within_s: float) -> bool:
        """Wait for its end, and then kill it. Returns False if it is stuck in the kernel."""
        self._listener.join(within_s)
        self.popen.kill()
        with suppress(subprocess.TimeoutExpired):
            self.popen.wait(_LAST_WORDS_S)
        return self.popen.returncode is not None
