import signal
import subprocess
import time

import pytest
from valkey import Valkey

from vllm_kv_offload_plugin.config import ConfigError
from vllm_kv_offload_plugin.storage import create_tiers
from vllm_kv_offload_plugin.storage.runner import Lane, TierRunner
from vllm_kv_offload_plugin.testing.tiers import TierContract, open_tier, record

from ..servers import free_port, program, valkey_cluster, valkey_server, wait_until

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
        sends = mocker.spy(
            tier._servers._client.connection_pool.connection_class, "send_packed_command"
        )
        records = [record(100) for _ in range(50)]
        tier.write(records)
        tier.refresh(records)
        tier.read(records)
        assert sends.call_count == 3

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

        endings = []
        runner.submit(time.monotonic_ns(), Lane.WRITE, work, 0.3)
        wait_until(lambda: endings.extend(e for e in runner.poll() if not e.late) or endings)
        return endings[0]

    assert [write().success for _ in range(5)] == [False] * 5
    with valkey_server(tmp_path, "--requirepass", "s3cret", port=port) as (_, process):
        wait_until(lambda: write().success)
        process.send_signal(signal.SIGSTOP)
        assert write().stuck
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: write().success)
    assert [("paused" in message, "work again" in message) for message in logged] == [
        (True, False),
        (False, True),
    ] * 2
    assert "s3cret" not in "".join(logged)
    runner.close(0)
