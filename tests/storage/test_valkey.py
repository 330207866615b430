import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from valkey import ConnectionPool, Valkey
from valkey.exceptions import ValkeyClusterException, ValkeyError

from vllm_kv_offload_plugin.config import ConfigError
from vllm_kv_offload_plugin.jobs import JobEnd
from vllm_kv_offload_plugin.storage import create_tiers
from vllm_kv_offload_plugin.storage.runner import Lane, TierRunner
from vllm_kv_offload_plugin.storage.valkey import servers
from vllm_kv_offload_plugin.testing.tiers import TierContract, open_tier, read_back, record

from ..servers import free_port, program, valkey_cluster, valkey_sentinel, valkey_server, wait_until
from .requests import Prompt

pytestmark = pytest.mark.slow

PASSWORD = "s3cret/word"


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with valkey_server(tmp_path_factory.mktemp("valkey")) as (port, _):
        yield port


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    """The address of a server with TLS and a password, and the option that trusts it."""
    folder = tmp_path_factory.mktemp("tls")
    command = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"]
    command += ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command, "-keyout", "key", "-out", "cert"], cwd=folder, check=True)
    options = ["--tls-cert-file", "cert", "--tls-key-file", "key", "--tls-auth-clients", "no"]
    with valkey_server(folder, *options, "--requirepass", PASSWORD) as (port, _):
        yield f"127.0.0.1:{port}", f"?ssl_ca_certs={folder}/cert"


class TestStandalone(TierContract):
    @pytest.fixture
    def settings(self, port):
        return {"type": "valkey", "url": f"redis://127.0.0.1:{port}/1"}

    def test_a_batch_is_one_round_trip(self, tier, mocker):
        sends = mocker.spy(ConnectionPool, "get_connection")
        records = [record(100) for _ in range(50)]
        tier.write(records)
        tier.refresh(records)
        tier.read(records)
        assert sends.call_count == 3

    def test_key_of_another_type_is_one_bad_value(self, tier, port):
        records = [record(100) for _ in range(3)]
        tier.write(records[::2])
        with Valkey("127.0.0.1", port, db=1) as client:
            client.lpush(f"kv-offload:{records[1].key.hex()}", "a list")
        assert tier.read(records) == [100, 0, 100]

    def test_expiry_is_set_and_renewed_by_use(self, settings, port):
        tier, written = open_tier(settings | {"ttl_s": 1000, "key_prefix": "mine:"}), record(10)
        tier.write([written])
        with Valkey("127.0.0.1", port, db=1) as client:
            name = f"mine:{written.key.hex()}"
            assert client.ttl(name) > 900
            client.expire(name, 5)
            tier.refresh([written])
            assert client.ttl(name) > 900


class TestCluster(TierContract):
    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, tmp_path_factory):
        with valkey_cluster(tmp_path_factory.mktemp("cluster")) as port:
            yield {"type": "valkey", "url": f"valkey://127.0.0.1:{port}"}

    def test_values_follow_a_redirection(self, tier, settings, mocker):
        wrong = ConnectionPool.from_url(settings["url"])
        mocker.patch("vllm_kv_offload_plugin.storage.valkey.tier.pool_for", return_value=wrong)
        records = [record(5000, 64) for _ in range(12)]
        assert tier.write(records) == 12
        assert all(read_back(tier, r.key, 5064) == r.to_bytes() for r in records)


class TestTlsAndPassword(TierContract):
    @pytest.fixture(params=["url", "environment"])
    def settings(self, secured, request, monkeypatch):
        address, trust = secured
        if request.param == "url":
            return {"type": "valkey", "url": f"valkeys://:s3cret%2Fword@{address}{trust}"}
        monkeypatch.setenv("CACHE_PASSWORD", PASSWORD)
        return {
            "type": "valkey",
            "url": f"valkeys://{address}{trust}",
            "password_env": "CACHE_PASSWORD",
        }


@pytest.mark.parametrize(
    "url",
    [
        "valkeys://:s3cret@{address}{trust}",
        "valkeys://{address}{trust}",
        "valkeys://:s3cret%2Fword@{address}",
        "valkeys://:s3cret%2Fword@{address}/99{trust}",
        "valkeys://:s3cret%2Fword@{address}{trust}&no_such_option=s3cret",
        "valkeys://:s3cret/word@{address}",
        "http://:s3cret@{address}",
    ],
)
def test_wrong_url_stops_the_start_and_shows_no_secret(secured, url):
    with pytest.raises(ConfigError, match="url") as raised:
        open_tier({"type": "valkey", "url": url.format(address=secured[0], trust=secured[1])})
    assert "s3cret" not in str(raised.value)


def test_server_that_is_down_or_stalled_is_paused_once_and_used_when_it_is_back(tmp_path, logged):
    port = free_port()
    (tier,) = create_tiers([{"type": "valkey", "url": f"valkey://:s3cret@127.0.0.1:{port}"}])
    runner = TierRunner(tier, "1:valkey", time.monotonic)
    runner.open()
    assert "can't be reached" in logged.pop()

    def write():
        def work(progress, go_on):
            progress.size = tier.write([record(10)])

        ends = []
        runner.submit(time.monotonic_ns(), Lane.WRITE, work, 0.3)
        wait_until(lambda: ends.extend(r.end for r in runner.poll()) or set(ends) - {JobEnd.LATE})
        return next(end for end in ends if end is not JobEnd.LATE)

    assert [write() for _ in range(5)] == [JobEnd.FAILED] * 5
    options = "--requirepass", "s3cret", "--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru"
    with valkey_server(tmp_path, *options, port=port) as (_, process):
        wait_until(lambda: write() is JobEnd.DONE)
        process.send_signal(signal.SIGSTOP)
        assert write() is JobEnd.STALLED
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: write() is JobEnd.DONE)
    assert [("paused" in message, "work again" in message) for message in logged] == [
        (True, False),
        (False, True),
    ] * 2
    assert "s3cret" not in "".join(logged)
    runner.close(0)


def url(port, login=""):
    return {"type": "valkey", "url": f"valkey://{login}127.0.0.1:{port}"}


def takes_a_store(tier):
    written = record(100)
    with suppress(ValkeyError, ValkeyClusterException, OSError):
        return tier.write([written]) and read_back(tier, written.key, 100) == written.to_bytes()
    return False


def test_stores_resume_after_a_failover_leaves_us_on_the_replica(tmp_path, mocker):
    with (
        valkey_server(tmp_path / "a", "--repl-diskless-sync-delay", 0) as (a, _),
        valkey_server(tmp_path / "b", "--replicaof", "127.0.0.1", a) as (b, _),
        Valkey("127.0.0.1", a) as first,
    ):
        primary, resolve = [a], socket.getaddrinfo
        mocker.patch(
            "socket.getaddrinfo",
            lambda host, port, *rest: resolve(host, primary[0] if port == 1 else port, *rest),
        )
        tier = open_tier(url(1))  # That port stands for a name that follows the primary.
        assert takes_a_store(tier)
        wait_until(lambda: first.info("replication").get("slave0", {}).get("state") == "online")
        first.execute_command("FAILOVER")
        replica = {"role": "slave", "master_failover_state": "no-failover"}
        wait_until(lambda: first.info("replication").items() >= replica.items())
        primary[0] = b
        assert takes_a_store(tier) or takes_a_store(tier), "only one store may be lost"
        wait_until(lambda: len(first.client_list("normal")) == 1)


def test_stores_resume_after_a_clusters_primary_goes_silent(tmp_path):
    with valkey_cluster(tmp_path, replica=True) as port, Valkey("127.0.0.1", port) as named:
        tier = open_tier(url(port))
        assert all(takes_a_store(tier) for _ in range(20))
        sockets = len(psutil.Process().net_connections())
        children = {child.pid: child for child in psutil.Process().children()}
        children[named.info()["process_id"]].suspend()
        wait_until(lambda: all(takes_a_store(tier) for _ in range(20)), 60)
        assert len(psutil.Process().net_connections()) <= sockets + 1


def test_acl_without_info_works(tmp_path):
    user = ["--user", "cache", "on", ">secret", "~*", "+@all", "-@dangerous"]
    with valkey_server(tmp_path, *user) as (port, _):
        assert takes_a_store(open_tier(url(port, "cache:secret@")))


@pytest.mark.parametrize("policy", ["allkeys-lru", "volatile-lru"])
def test_full_server_is_mostly_kv_goes_on_storing_and_loses_little_to_reads(tmp_path, policy):
    bound = ("--maxmemory", "256mb", "--maxmemory-policy", policy)
    with valkey_server(tmp_path, *bound) as (port, _), Valkey("127.0.0.1", port) as server:
        tier = open_tier(url(port))
        prompts = [Prompt(tier, [number] * 255, 64 << 10) for number in range(20)]
        for prompt in prompts:
            prompt.write()
        held = sum(listing.size for listing in tier.scan() if listing.size > 1 << 20)
        assert held > 0.85 * (256 << 20)
        evicted = server.info("stats")["evicted_keys"]
        assert evicted and sum(prompt.hit() for prompt in prompts) > 5 * 255
        assert server.info("stats")["evicted_keys"] <= evicted + 2


def test_sentinel_is_refused_with_the_fix(tmp_path):
    with valkey_sentinel(tmp_path) as port, pytest.raises(ConfigError, match="follows the primary"):
        open_tier(url(port))


@contextmanager
def slow_link(port, flowing):
    """Yields the port of a relay for one connection. It passes 64 KiB in 10 ms while `flowing`."""

    def relay(source, target):
        with suppress(OSError), source, target:
            while flowing.wait() and (data := source.recv(64 << 10)):
                target.sendall(data)
                time.sleep(0.01)

    def serve():
        ends = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
        threading.Thread(target=relay, args=ends, daemon=True).start()
        relay(*reversed(ends))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]
        flowing.set()


@pytest.mark.parametrize("is_secured", [False, True])
def test_link_that_is_slow_moves_a_value_and_only_silence_times_out(
    port, secured, is_secured, monkeypatch
):
    monkeypatch.setattr(servers, "_REPLY_TIMEOUT_S", 1.0)
    flowing, written = threading.Event(), record(12 << 20)  # It takes two seconds or so.
    flowing.set()
    with slow_link(int(secured[0].split(":")[1]) if is_secured else port, flowing) as relay:
        tls = {"url": f"valkeys://:s3cret%2Fword@127.0.0.1:{relay}{secured[1]}"}
        tier = open_tier(url(relay) | (tls if is_secured else {}))
        assert tier.write([written]) == 1
        assert read_back(tier, written.key, written.size) == written.to_bytes()
        flowing.clear()
        with pytest.raises(TimeoutError):
            tier.write([record(2 << 20)])
