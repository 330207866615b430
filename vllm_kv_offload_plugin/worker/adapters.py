"""Digests LoRA adapters as this worker holds them. Their files may have changed, or never been."""

from collections.abc import Mapping
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch

from ..logs import ThrottledWarning
from ..vllm.protocols import Lora
from .identity import digest
from .weights import digest_tensors

_warn = ThrottledWarning()


class AdapterSource(Protocol):
    def loaded(self) -> Mapping[int, Any]:
        """By id. Loading an adapter again makes a new object."""

    def read(self, lora: Lora) -> Any:
        """The adapter as it would be loaded now. It does not become one of the loaded."""

    def tensors(self, adapter: Any) -> list[tuple[str, torch.Tensor]]: ...


class AdapterDigests:
    def __init__(self, source: AdapterSource, settings: object) -> None:
        self._source, self._settings = source, settings
        self._digests: WeakKeyDictionary[Any, bytes] = WeakKeyDictionary()
        self._told: dict[int, bytes | None] = {}
        self._changed: list[int] = []

    def of(self, lora: Lora) -> bytes | None:
        """None if it can't be read."""
        try:
            adapter = self._source.loaded().get(lora.lora_int_id) or self._source.read(lora)
            content = self._digest(adapter)
        except Exception as error:  # A client's path, and whatever vLLM's loader makes of it.
            _warn("The LoRA %r is not offloaded, since it can't be read: %r", lora.lora_name, error)
            content = None
        self._tell(lora.lora_int_id, content)
        return content

    def take_changed(self) -> list[int]:
        """The ids of those that are no longer what `of` has said."""
        if self._told:
            for number, adapter in self._source.loaded().items():
                if self._told.get(number):
                    self._tell(number, self._digest(adapter))
        changed, self._changed = self._changed, []
        return changed

    def _tell(self, number: int, content: bytes | None) -> None:
        if (self._told.get(number) or content) != content:
            self._changed.append(number)
        self._told[number] = content

    def _digest(self, adapter: Any) -> bytes:
        if (known := self._digests.get(adapter)) is None:
            weights = digest_tensors(self._source.tensors(adapter))
            known = self._digests[adapter] = digest([self._settings, weights.hex()])
        return known
