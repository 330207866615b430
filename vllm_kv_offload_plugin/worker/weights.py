"""Fingerprints of a model's weights in memory."""

import hashlib
from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
import xxhash

_SLICE_BYTES = 16 << 20
_SAMPLE_BYTES = 4096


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
                multipliers[data.device] = random_multipliers(_SLICE_BYTES).to(data.device)
            digest.update(weighted_sums(data, multipliers[data.device]))
    return digest.digest()


@torch.inference_mode()
def sample_tensors(tensors: Iterable[torch.Tensor]) -> bytes:
    """Reads a little from the middle of each, with one copy from each device."""
    samples: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if not tensor.is_meta and tensor.numel():
            data = (
                tensor.view(-1).view(torch.uint8) if tensor.is_contiguous() else _bytes_of(tensor)
            )
            start = max(len(data) - _SAMPLE_BYTES, 0) // 2
            samples.setdefault(data.device, []).append(data[start : start + _SAMPLE_BYTES])
    digest = xxhash.xxh3_128()
    for parts in samples.values():
        digest.update(torch.cat(parts).cpu().numpy().data)
    return digest.digest()


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    # In memory order, so that a transposed weight is not copied.
    order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    return tensor.detach().permute(order).reshape(-1).contiguous().view(torch.uint8)


@cache
def random_multipliers(slice_bytes: int) -> torch.Tensor:
    """Odd, and the same on every host and with every version of torch."""
    noise = hashlib.shake_128(b"kv-offload").digest(2 * slice_bytes)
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
