"""Real Valkey, S3 and Prometheus servers on loopback."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.error import HTTPError
from urllib.parse import urlencode, urlsplit
from urllib.request import urlopen

import psutil
import pytest

_TOOLS = Path(__file__).parents[1] / ".tools/servers/bin"
_PORTS = iter(random.SystemRandom().sample(range(18_000, 32_000), 14_000))
S3_ENV = {
    "AWS_ACCESS_KEY_ID": "test",
    "AWS_SECRET_ACCESS_KEY": "dummy-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def program(name, is_required=True):
    path = shutil.which(name, path=f"{_TOOLS}{os.pathsep}{os.environ['PATH']}")
    if path is None:
        report = pytest.fail if is_required and os.environ.get("CI") else pytest.skip
        report(f"{name} is not installed. `make test` gets it if micromamba is.")
    return path


def free_port():
    """Below the range from which the kernel picks, or a client might take it before the server."""
    for port in _PORTS:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def wait_until(condition, timeout_s=30.0):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


def has_ended(pid):
    """A container's first process may never reap an orphan."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def _listens(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


@contextmanager
def running(command, folder, port):
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "log").open("a") as log:
        process = subprocess.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log)
    try:
        wait_until(lambda: process.poll() is not None or _listens(port), 90)
        assert process.poll() is None, (folder / "log").read_text()[-3000:]
        yield process
    finally:
        process.send_signal(signal.SIGKILL)
        process.wait()


@contextmanager
def valkey_server(folder, *options, port=None):
    """Yields the port and the process."""
    port = port or free_port()
    command = [program("valkey-server"), "--bind", "127.0.0.1", "--save", ""]
    ports = ["--port", 0, "--tls-port", port] if "--tls-cert-file" in options else ["--port", port]
    with running([*command, *ports, *options], folder, port) as process:
        yield port, process


@contextmanager
def valkey_sentinel(folder):
    port = free_port()
    (folder / "sentinel.conf").write_text(f"bind 127.0.0.1\nport {port}\n")
    with running([program("valkey-server"), "sentinel.conf", "--sentinel"], folder, port):
        yield port


@contextmanager
def valkey_cluster(folder, replica=False):
    """Three primaries, and maybe a replica of the first. Yields the first one's port."""
    from valkey import Valkey

    with ExitStack() as stack:
        buses, nodes = [free_port() for _ in range(3 + replica)], []
        for number, bus in enumerate(buses):
            options = ("--cluster-enabled", "yes", "--cluster-port", bus)
            options += ("--cluster-node-timeout", 3000, "--repl-diskless-sync-delay", 0) * replica
            port, _ = stack.enter_context(valkey_server(folder / str(number), *options))
            nodes.append((port, stack.enter_context(Valkey("127.0.0.1", port))))
        for (_, node), slots in zip(
            nodes, [(0, 5000), (5001, 10000), (10001, 16383)], strict=False
        ):
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
        for _, node in nodes:
            node.execute_command("CLUSTER", "MEET", "127.0.0.1", nodes[0][0], buses[0])
        wait_until(lambda: all(n.cluster("info")["cluster_state"] == "ok" for _, n in nodes))
        if replica:
            first, last = nodes[0][1], nodes[-1][1]
            last.execute_command("CLUSTER", "REPLICATE", first.execute_command("CLUSTER", "MYID"))
            wait_until(lambda: last.info("replication").get("master_link_status") == "up")
            slots = [partial(node.execute_command, "CLUSTER", "SLOTS") for _, node in nodes]
            first.set("a key of slot 0 to 5000 {b}", "Replicas are listed once they have a write.")
            wait_until(lambda: all(len(min(ask())) == 4 for ask in slots))
        yield nodes[0][0]


@contextmanager
def s3_server(folder):
    """SeaweedFS, with a bucket. Yields a tier's settings."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    folder.mkdir(parents=True, exist_ok=True)
    login = {"accessKey": S3_ENV["AWS_ACCESS_KEY_ID"], "secretKey": S3_ENV["AWS_SECRET_ACCESS_KEY"]}
    user = {"name": "test", "credentials": [login], "actions": ["Admin"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    ports = {name: free_port() for name in ("master", "volume", "filer", "s3")}
    command = [program("weed"), "server", "-s3", "-s3.config=users.json", "-dir=."]
    command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=256", "-volume.max=64"]
    for name, port in ports.items():
        command += [f"-{name}.port={port}", f"-{name}.port.grpc={free_port()}"]
    endpoint = f"http://127.0.0.1:{ports['s3']}"
    with pytest.MonkeyPatch.context() as patch, running(command, folder, ports["s3"]):
        for name, value in S3_ENV.items():
            patch.setenv(name, value)
        client = boto3.Session().client("s3", endpoint_url=endpoint)

        def takes_objects():
            with suppress(BotoCoreError, ClientError):
                client.create_bucket(Bucket="cache")
            with suppress(BotoCoreError, ClientError):
                return client.put_object(Bucket="cache", Key="ready", Body=bytes(1 << 20))
            return False

        # After its first write, it holds up all others until it is 15 s old.
        for _ in range(2):
            wait_until(takes_objects, 90)
        yield {"type": "s3", "bucket": "cache", "endpoint": endpoint}


@contextmanager
def prometheus(folder, target_url, rules):
    """Scrapes twice a second. Yields `ask(endpoint, **parameters)`, for its HTTP API."""
    folder.mkdir(parents=True)
    scrape = {"job_name": "vllm", "static_configs": [{"targets": [urlsplit(target_url).netloc]}]}
    often = dict.fromkeys(("scrape_interval", "scrape_timeout", "evaluation_interval"), "500ms")
    config = {"global": often, "rule_files": [str(rules)], "scrape_configs": [scrape]}
    (folder / "prometheus.yml").write_text(json.dumps(config))
    port = free_port()

    def ask(endpoint, **parameters):
        url = f"http://127.0.0.1:{port}/api/v1/{endpoint}?{urlencode(parameters)}"
        try:
            with urlopen(url, timeout=30) as response:
                return json.load(response)["data"]
        except HTTPError as error:
            assert error.code == 503, error.read()  # It is still starting.
            return {"result": []}

    with running([program("prometheus"), f"--web.listen-address=127.0.0.1:{port}"], folder, port):
        yield ask
