"""Proves a handler at start, with a round trip on the real cache."""

import time
from collections.abc import Callable, Sequence
from itertools import chain

import numpy as np
import torch

from ..logs import logger
from .handler import Copy, TransferHandler
from .pages import DevicePages
from .plain import TorchHandler
from .pool import HostPool

# Generous, because the first load may compile a kernel.
_TIMEOUT_S = 120.0
_SAME_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ProofError(RuntimeError):
    pass


class StuckCopyError(RuntimeError):
    """The copy may still write, so neither the cache nor the pool can be trusted."""


def open_proven_handler(
    create: Callable[[DevicePages, HostPool], TransferHandler], pages: DevicePages, pool: HostPool
) -> TransferHandler:
    """The handler that `create` makes or, if that one fails, the plain one."""
    try:
        return _proven(create(pages, pool), pages, pool)
    except StuckCopyError:
        raise
    except Exception as error:
        logger.warning(
            "The KV transfer handler can't be used: %s. Using slower, plain torch copies.",
            error,
        )
    return _proven(TorchHandler(pages, pool), pages, pool)


def prove_plain_handler(pages: DevicePages, pool: HostPool) -> None:
    """For a worker that may have to change to it later, when its cache is in use."""
    _proven(TorchHandler(pages, pool), pages, pool).shutdown()


def _proven(handler: TransferHandler, pages: DevicePages, pool: HostPool) -> TransferHandler:
    try:
        with pool.exclusive(), torch.inference_mode():
            for group, layers in enumerate(pages.layers):
                if layers and pool.block_frames[group] <= len(pool.frames):
                    _round_trip(handler, group, pages, pool)
    except BaseException:
        handler.shutdown()
        raise
    return handler


def _round_trip(handler: TransferHandler, group: int, pages: DevicePages, pool: HostPool) -> None:
    """Move the last block to the first through the pool, and see the first's neighbour left alone.

    It writes and checks raw memory, and never `pages.regions`, which the handler copies by. So
    it also fails if the regions leave out a part of a page.
    """
    source, target = pages.num_blocks - 1, 0
    blocks = sorted({target, min(target + 1, source), source})
    layers = list(zip(pages.layers[group], pages.page_bytes[group], strict=True))
    memory = {block: [_raw_page(*layer, block) for layer in layers] for block in blocks}
    saved = {block: _snapshot(memory[block]) for block in blocks}
    frames = range(len(pool.frames) - 1, -1, -1)[: pool.block_frames[group]]
    generator = np.random.SFC64(group)
    try:
        for page in chain(*memory.values()):
            noise = torch.from_numpy(generator.random_raw(page.nbytes // 8 + 1).view(np.uint8))
            page.copy_(noise[: page.nbytes].view(page.dtype).view(page.shape))
        expected = {block: _snapshot(memory[block]) for block in blocks}
        expected[target] = expected[source]
        handler.store(0, [Copy(group, [source], frames)])
        _wait(handler)
        handler.load(1, [Copy(group, [target], frames)])
        _wait(handler)
        if not all(all(map(np.array_equal, _snapshot(memory[b]), expected[b])) for b in blocks):
            raise ProofError(f"{type(handler).__name__} changed a block on its way to RAM and back")
    finally:
        for page, original in zip(chain(*memory.values()), chain(*saved.values()), strict=True):
            page.copy_(original)


def _raw_page(layer: torch.Tensor, page_bytes: int, block: int) -> torch.Tensor:
    shown = layer[block]
    if page_bytes <= shown.nbytes:  # Its heads may lie far apart, but it has no other bytes.
        return shown.view(_SAME_SIZE[shown.itemsize])
    raw = torch.empty(0, dtype=torch.uint8, device=layer.device).set_(layer.untyped_storage())
    return raw.narrow(0, shown.data_ptr() - raw.data_ptr(), page_bytes)


def _snapshot(pages: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [page.to("cpu", copy=True) for page in pages]


def _wait(handler: TransferHandler) -> None:
    deadline = time.monotonic() + _TIMEOUT_S
    while not (results := handler.poll()):
        if time.monotonic() > deadline:
            raise StuckCopyError(
                f"{type(handler).__name__} did not copy one block in {_TIMEOUT_S:.0f} s. "
                "Check the device and its driver."
            )
        time.sleep(0.0005)
    if results[0].error:
        raise ProofError(f"{type(handler).__name__} failed to copy a block ({results[0].error})")
