"""Keeps a client for a server or a cluster, and makes a new one after a failover."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from ...config import ConfigError

_CONNECT_TIMEOUT_S = 2.0
# Without a single byte. It also bounds the wait for a primary that has gone silent.
_REPLY_TIMEOUT_S = 3.0


class Servers:
    def __init__(self, url: str, password: str | None) -> None:
        self._url = url
        self._options: dict[str, Any] = {
            "socket_connect_timeout": _CONNECT_TIMEOUT_S,
            "socket_timeout": _REPLY_TIMEOUT_S,
            "password": password,
        }
        self._entry_urls = deque([url])
        """For a cluster, one for each node, since the node that the operator named may die."""
        self._lock = threading.Lock()
        self._client: Any = None
        self.evicts_only_expiring_keys = False
        self.memory_risk: str | None = None

    @contextmanager
    def client(self) -> Iterator[Any]:
        from valkey import exceptions

        with self._lock:
            client = self._client = self._client or self._connect()
        try:
            yield client
        except (
            OSError,
            exceptions.ConnectionError,
            exceptions.TimeoutError,
            exceptions.ReadOnlyError,
            exceptions.ClusterError,
            exceptions.ValkeyClusterException,
        ):
            # The name may now stand for another server, and a cluster's slots may have moved.
            self._drop(client)
            raise

    def _connect(self) -> Any:
        from valkey import Valkey, ValkeyCluster

        url = self._entry_urls[0]
        self._entry_urls.rotate(-1)
        client: Any = Valkey.from_url(url, **self._options)
        try:
            mode = _mode(client)
            if mode == "sentinel":
                raise ConfigError(
                    "The valkey tier's url names a Sentinel, which holds no data. Give a name that "
                    "follows the primary, such as a Kubernetes Service, or use cluster mode."
                )
            self._read_memory_rules(client)
        except Exception:
            client.close()
            raise
        if mode != "cluster":
            return client
        client.close()
        client = ValkeyCluster.from_url(
            url, require_full_coverage=False, cluster_error_retry_attempts=1, **self._options
        )
        self._entry_urls = deque([self._url, *map(self._url_of, client.get_nodes())])
        return client

    def _read_memory_rules(self, client: Any) -> None:
        from valkey.exceptions import ResponseError

        try:
            rules = client.info("memory")
        except ResponseError:  # An ACL hides them.
            rules = {"maxmemory_policy": "volatile"}
        policy = str(rules.get("maxmemory_policy"))
        self.evicts_only_expiring_keys = policy.startswith("volatile")
        if rules.get("maxmemory") == 0:
            self.memory_risk = "has no maxmemory, so it grows until its host runs out of memory"
        elif policy == "noeviction":
            self.memory_risk = "evicts nothing, so it refuses all writes once it is full"

    def _url_of(self, node: Any) -> str:
        parts = urlsplit(self._url)
        login = "".join(parts.netloc.rpartition("@")[:2])
        host = f"[{node.host}]" if ":" in node.host else node.host
        return parts._replace(netloc=f"{login}{host}:{node.port}").geturl()

    def _drop(self, client: Any) -> None:
        with self._lock:
            if self._client is client:
                self._client = None
        # Again for each thread that fails, since it may have reconnected meanwhile.
        getattr(client, "disconnect_connection_pools", client.close)()

    def close(self) -> None:
        if self._client is not None:
            self._drop(self._client)


def pool_for(client: Any, name: object) -> Any:
    """The connections to the server that has this key."""
    if hasattr(client, "get_node_from_key"):
        client = client.get_valkey_connection(client.get_node_from_key(name))
    return client.connection_pool


def _mode(client: Any) -> str:
    """No ACL can forbid HELLO."""
    from valkey.exceptions import ResponseError

    try:
        reply = client.execute_command("HELLO")
    except ResponseError:  # Before Redis 6.
        return str(client.info("server")["redis_mode"])
    facts = reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))
    return bytes(facts[b"mode"]).decode()
