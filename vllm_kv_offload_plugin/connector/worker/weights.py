"""Fingerprints of a model's weights, in memory and in its checkpoint."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import xxhash

_SLICE_BYTES = 16 << 20
_SAMPLE_BYTES = 1024
_LONGEST_HEADER = 100 << 20  # The format's own limit.


@torch.inference_mode()
def digest_tensors(tensors: Iterable[tuple[str, torch.Tensor]]) -> bytes:
    """Reads every byte, on the device where it lies."""
    digest = hashlib.sha256()
    multipliers: dict[torch.device, torch.Tensor] = {}
    for name, tensor in sorted(tensors, key=lambda item: item[0]):
        digest.update(repr((name, tuple(tensor.shape), tensor.dtype)).encode())
        if tensor.is_meta or not tensor.numel():
            continue
        data = _bytes_of(tensor)
        if data.device.type == "cpu":
            digest.update(xxhash.xxh3_128_digest(data.numpy().data))
        else:
            if data.device not in multipliers:
                multipliers[data.device] = random_multipliers().to(data.device)
            digest.update(weighted_sums(data, multipliers[data.device]))
    return digest.digest()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    # In memory order, so that a transposed weight is not copied.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).reshape(-1).contiguous().view(torch.uint8)


def random_multipliers() -> torch.Tensor:
    """Odd, and the same on every host and with every version of torch."""
    noise = hashlib.shake_128(b"kv-offload").digest(2 * _SLICE_BYTES)
    return torch.from_numpy(np.frombuffer(noise, dtype="<i8") | 1)


def weighted_sums(data: torch.Tensor, multipliers: torch.Tensor) -> bytes:
    """A hash that an accelerator computes at memory speed: 64 bits for each slice.

    A change to one word always shows, and any other but for a chance of 2**-32 or less.
    """
    sums = []
    for piece in data.split(_SLICE_BYTES):
        if len(piece) % 4 or piece.storage_offset() % 4:
            piece = torch.cat([piece, piece.new_zeros(-len(piece) % 4)])
        words = piece.view(torch.int32)
        sums.append((words * multipliers[: len(words)]).sum())
    return torch.stack(sums).cpu().numpy().tobytes()


def digest_checkpoint(folder: Path, *, whole: bool) -> bytes | None:
    """Of each tensor in the safetensors files: all of it, or a sample from its middle.

    It does not depend on how the tensors are spread over files. None if there are none.
    """
    with ThreadPoolExecutor(16) as threads:
        files = threads.map(lambda f: [*_digest_file(f, whole)], folder.glob("*.safetensors"))
        tensors = sorted(tensor for file in files for tensor in file)
    return hashlib.sha256(repr(tensors).encode()).digest() if tensors else None


def _digest_file(path: Path, whole: bool) -> Iterator[tuple[str, str, bytes]]:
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
