"""What a disk or a server can do without us, and what vLLM's fs tier does. All in GB/s."""

import csv
import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tests.servers import program

MIB = 1 << 20
PARALLEL = 8
_VALUE_BYTES = 2 * MIB


def rate(size: int, action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return size / (time.perf_counter() - started) / 1e9


def fio(folder: Path, way: str, size: int) -> float:
    """With O_DIRECT and large requests, whatever our chunks are. Writes go to new files."""
    if way == "write":
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    command = [program("fio"), "--name=limit", f"--directory={folder}", f"--rw={way}", "--direct=1"]
    command += [f"--bs={2 * _VALUE_BYTES}", f"--numjobs={PARALLEL}", f"--size={size // PARALLEL}"]
    command += ["--thread", "--iomem=malloc", f"--iomem_align={2 * MIB}"]
    command += ["--group_reporting", "--output-format=json"]
    # Huge pages for its buffers, as the pool has. With small ones a disk can be far slower.
    env = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    return json.loads(subprocess.check_output(command, env=env))["jobs"][0][way]["bw_bytes"] / 1e9


def valkey_benchmark(port: int, size: int) -> float:
    """GETs of as many different values as make up `size`."""
    values = size // _VALUE_BYTES
    command = [program("valkey-benchmark"), "-h", "127.0.0.1", "-p", port, "-c", PARALLEL, "--csv"]
    command += ["-d", _VALUE_BYTES, "-r", values, "--sequential", "-n", 2 * values, "-t", "set,get"]
    rows = csv.DictReader(subprocess.check_output(list(map(str, command)), text=True).splitlines())
    return next(float(row["rps"]) for row in rows if row["test"] == "GET") * _VALUE_BYTES / 1e9


def plain_objects(settings: dict[str, Any], size: int) -> Callable[[], float]:
    """boto3 reads objects as large as ours, and checks nothing."""
    import boto3
    from botocore.config import Config

    options = Config(
        request_checksum_calculation="when_required", response_checksum_validation="when_required"
    )
    client = boto3.Session().client("s3", endpoint_url=settings["endpoint"], config=options)
    body = os.urandom(16 * MIB)
    names = [{"Bucket": settings["bucket"], "Key": f"plain/{n}"} for n in range(size // len(body))]
    for name in names:
        client.put_object(**name, Body=body)

    def read() -> None:
        with ThreadPoolExecutor(PARALLEL) as threads:
            list(threads.map(lambda name: len(client.get_object(**name)["Body"].read()), names))

    return lambda: rate(size, read)


class VllmFs:
    """The calls in which vLLM's fs tier moves one request's blocks, on one thread."""

    def __init__(self, folder: Path, view: memoryview, chunk_bytes: int) -> None:
        self._folder, self._view, self._chunk_bytes = folder, view, chunk_bytes
        self._offsets = list(range(0, len(view), chunk_bytes))
        self._paths = [str(folder / f"{n % 64}/{n}") for n in range(len(self._offsets))]

    def write(self, requests: int) -> float:
        from vllm.v1.kv_offload.tiering.fs.io import batch_store_block

        shutil.rmtree(self._folder, ignore_errors=True)
        return self._run(batch_store_block, requests)

    def read(self, requests: int) -> float:
        from vllm.v1.kv_offload.tiering.fs.io import batch_load_block

        return self._run(batch_load_block, requests)

    def _run(self, move: Callable[..., object], requests: int) -> float:
        def one(n: int) -> None:
            paths, offsets = self._paths[n::requests], self._offsets[n::requests]
            move(paths, self._view, offsets, self._chunk_bytes)

        with ThreadPoolExecutor(requests) as threads:
            return rate(len(self._view), lambda: list(threads.map(one, range(requests))))
