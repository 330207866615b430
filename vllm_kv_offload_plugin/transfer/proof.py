"""Proves a handler at start, with a round trip on the real cache."""

import time
from collections.abc import Callable, Sequence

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


def _proven(handler: TransferHandler, pages: DevicePages, pool: HostPool) -> TransferHandler:
    try:
        with pool.exclusive(), torch.inference_mode():
            for group, layers in enumerate(pages.layers):
                if layers and pool.block_frames[group] <= len(pool.frames):
                    _round_trip(handler, group, layers, pool)
    except BaseException:
        handler.shutdown()
        raise
    return handler


def _round_trip(
    handler: TransferHandler, group: int, layers: Sequence[torch.Tensor], pool: HostPool
) -> None:
    """Move the last block to the first through the pool, and see its neighbour left alone.

    The layers' own tensors are written and checked, so this proves the regions as well.
    """
    views = [layer.view(_SAME_SIZE[layer.element_size()]) for layer in layers]
    source, target = len(views[0]) - 1, 0
    blocks = sorted({target, min(target + 1, source), source})
    saved = [view[blocks].cpu() for view in views]
    frames = range(len(pool.frames) - 1, -1, -1)[: pool.block_frames[group]]
    generator = torch.Generator().manual_seed(group)
    try:
        for view, original in zip(views, saved, strict=True):
            size = (original.numel() * original.element_size(),)
            noise = torch.randint(256, size, dtype=torch.uint8, generator=generator)
            view[blocks] = noise.view(view.dtype).view(original.shape).to(view.device)
        expected = [view[[source, *blocks[1:]]].cpu() for view in views]
        handler.store(0, [Copy(group, [source], frames)])
        _wait(handler)
        handler.load(1, [Copy(group, [target], frames)])
        _wait(handler)
        if not all(view[blocks].cpu().equal(e) for view, e in zip(views, expected, strict=True)):
            raise ProofError(f"{type(handler).__name__} changed a block on its way to RAM and back")
    finally:
        for view, original in zip(views, saved, strict=True):
            view[blocks] = original.to(view.device)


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
