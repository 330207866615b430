"""Digests all that shaped a worker's KV bytes, beyond the tokens, for its stored keys."""

import hashlib
import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..logs import logger
from ..storage.format.catalog import Namespace
from .checkpoints import digest_checkpoint, local_folder
from .weights import digest_tensors, sample_tensors


class Engine(NamedTuple):
    label: str
    """The model, as an operator would know it."""
    settings: object
    """The same on all ranks. This and `pages` are anything that `as_text` can write."""
    pages: object
    checkpoint: tuple[str, str | None] | None
    """A folder or a Hugging Face name, and the revision. Only tiers need it."""
    models: Callable[[], Sequence[torch.nn.Module]]


class Identity:
    """Call it for the namespace of the weights that are in memory now, or None if unknown."""

    def __init__(self, engine: Engine, shard: int) -> None:
        self._engine = engine
        self._settings = digest(engine.settings)
        self._shard = digest([shard, engine.pages])
        self._checkpoint: bytes | None = None
        self._is_first = True

    def __call__(self) -> Namespace | None:
        started = time.perf_counter()
        try:
            weights = self._digest_weights()
        except Exception as error:  # A kernel's own kind of tensor may raise anything.
            logger.warning(
                "No KV tier is used, and each reset empties RAM: the weights can't be read: %r",
                error,
            )
            return None
        logger.info("Fingerprinted the weights in %.2f s.", time.perf_counter() - started)
        return Namespace(
            hashlib.sha256(self._settings + (self._checkpoint or b"")).digest(),
            hashlib.sha256(self._shard + weights).digest(),
            self._engine.label,
        )

    def sample(self) -> bytes:
        """A digest that takes milliseconds, and that a step of training changes."""
        try:
            found = [named for model in self._engine.models() for named in model.named_parameters()]
            # Load balancing moves experts about, with no change to what they compute.
            return sample_tensors(tensor for name, tensor in found if ".experts." not in name)
        except Exception:  # Then every byte can't be read either, which is reported.
            return b""

    def _digest_weights(self) -> bytes:
        is_first, self._is_first = self._is_first, False
        tensors = _tensors(self._engine.models())
        # Some kernels repack a weight out of sight, and leave an empty one behind.
        hidden = any(name.endswith(".weight") and not t.numel() for name, t in tensors)
        where = self._engine.checkpoint
        if is_first and where and (folder := local_folder(where[0], "config.json", where[1])):
            self._checkpoint = digest_checkpoint(folder, whole=hidden)
        if hidden and not (is_first and self._checkpoint):
            raise RuntimeError("they are repacked in memory, and no checkpoint is known to match")
        return digest_tensors(tensors)


def _tensors(models: Sequence[torch.nn.Module]) -> list[tuple[str, torch.Tensor]]:
    """Parameters and persistent buffers, which include the KV scales."""
    return [
        (f"{index}.{name}", tensor)
        for index, model in enumerate(models)
        for name, tensor in model.state_dict().items()
        if isinstance(tensor, torch.Tensor)
    ]


def as_text(description: Any) -> str:
    def plain(value: Any) -> Any:
        return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)

    return json.dumps(description, sort_keys=True, default=plain)


def digest(description: Any) -> bytes:
    return hashlib.sha256(as_text(description).encode()).digest()
