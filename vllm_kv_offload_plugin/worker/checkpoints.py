"""Fingerprints of a model's weights in its files. They don't depend on how it is sharded."""

import hashlib
import json
import os
import socket
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import xxhash
from huggingface_hub import try_to_load_from_cache

from ..logs import logger
from .ranks import Peers

_SLICE_BYTES = 16 << 20
_SAMPLE_BYTES = 1024
_LONGEST_HEADER = 100 << 20  # The format's own limit.

_Tensor = tuple[str, str, bytes]
"""Its name, its type and shape, and its digest."""


class UnknownWeightsError(Exception):
    """The files may not be what is in memory. The message says why."""


def local_folder(name: str, known_file: str, revision: str | None = None) -> Path | None:
    """A folder, or a Hugging Face repository that has been downloaded. Downloads nothing."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    try:
        cached = try_to_load_from_cache(name, known_file, revision=revision)
    except ValueError:  # Not a repository's name either.
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def digest_checkpoint(folder: Path, *, whole: bool) -> bytes | None:
    """Of each tensor in the safetensors files: all of it, or a sample from its middle.

    It does not depend on how the tensors are spread over files. None if there are none.
    """
    tensors = _digest_files(folder.glob("*.safetensors"), whole)
    return _combined(tensors) if tensors else None


def digest_on_each_host(name: str, revision: str | None, peers: Peers) -> str:
    """Of every byte. Every worker calls this, and those of a host share the reading."""
    started, host = time.perf_counter(), socket.gethostname()
    hosts = peers.gather(host)
    turn = slice(hosts[: peers.rank].count(host), None, hosts.count(host))
    tensors, problem = [], None
    try:
        files = _files_as_loaded(name, revision)
        tensors = _digest_files(files[turn], whole=True)
        _files_as_loaded(name, revision)
    except (OSError, ValueError, KeyError, UnknownWeightsError) as error:
        problem = f"the checkpoint {name} can't vouch for the weights ({error})"
    if problem := next(filter(None, peers.gather(problem)), None):
        raise UnknownWeightsError(problem)
    by_host: dict[str, list[_Tensor]] = {host: [] for host in hosts}
    for host, part in zip(hosts, peers.gather(tensors), strict=True):
        by_host[host] += part
    found, *others = {_combined(tensors) for tensors in by_host.values()}
    if others:
        raise UnknownWeightsError(f"the hosts have different copies of the checkpoint {name}")
    logger.info("Read the whole checkpoint in %.2f s.", time.perf_counter() - started)
    return found.hex()


def _files_as_loaded(name: str, revision: str | None) -> list[Path]:
    folder = local_folder(name, "config.json", revision)
    files = sorted(folder.glob("*.safetensors")) if folder else []
    if not files:
        raise UnknownWeightsError("it has no safetensors files on this host")
    # A download may be newer than this process, but its files are named by their content.
    if Path(name).expanduser().is_dir():
        changed_at = max(s.st_ctime for file in files for s in (file.stat(), file.lstat()))
        if changed_at > psutil.Process().create_time():
            raise UnknownWeightsError("it has changed since this process started")
    return files


def _combined(tensors: Iterable[_Tensor]) -> bytes:
    return hashlib.sha256(repr(sorted(tensors)).encode()).digest()


def _digest_files(files: Iterable[Path], whole: bool) -> list[_Tensor]:
    with ThreadPoolExecutor(16) as threads:
        parts = threads.map(lambda file: [*_digest_file(file, whole)], files)
        return [tensor for part in parts for tensor in part]


def _digest_file(path: Path, whole: bool) -> Iterator[_Tensor]:
    with path.open("rb", buffering=0) as file:
        header_size = min(int.from_bytes(file.read(8), "little"), _LONGEST_HEADER)
        header = json.loads(file.read(header_size))
        header.pop("__metadata__", None)
        for name, tensor in header.items():
            start, stop = (8 + header_size + offset for offset in tensor["data_offsets"])
            if not whole and stop - start > _SAMPLE_BYTES:
                start = (start + stop - _SAMPLE_BYTES) // 2
                stop = start + _SAMPLE_BYTES
            digest = xxhash.xxh3_128()
            for offset in range(start, stop, _SLICE_BYTES):
                digest.update(os.pread(file.fileno(), min(_SLICE_BYTES, stop - offset), offset))
            yield name, f"{tensor['dtype']}{tensor['shape']}", digest.digest()
