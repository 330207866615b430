"""Where vLLM offers a connector no way, and we reach around its interface.

`tests/vllm/test_internals.py` fails when vLLM changes under one of these.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any
from weakref import WeakKeyDictionary, finalize

from .protocols import BlockPool, Lora, Request


def _callers(*names: str) -> Iterator[Any]:
    """The local variables of those names in each calling frame, the nearest first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield from map(frame.f_locals.get, names)


def find_model_runner() -> Any:
    """While the KV caches are registered: the model runner that is doing it, or None.

    Stored keys cover the weights in memory, but vLLM hands a connector no reference to them.
    """
    return next((c for c in _callers("self", "runner") if hasattr(type(c), "get_model")), None)


def models_of(runner: Any) -> list[Any]:
    draft = runner.get_draft_model() if hasattr(runner, "get_draft_model") else None
    return [runner.get_model(), *([] if draft is None else [draft])]


def encoded_media(runner: Any) -> set[str]:
    """The ids of the items whose encoder output the runner has cached."""
    cache = getattr(runner, "encoder_cache", None)
    return set() if cache is None else set(cache.encoder_outputs)


class RunnerAdapters:
    """The LoRA adapters in a model runner's host memory."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner

    def loaded(self) -> Mapping[int, Any]:
        return self._runner.lora_manager._adapter_manager.list_adapters()  # type: ignore[no-any-return]

    def read(self, lora: Lora) -> Any:
        # `add_adapter` would also take a slot on the device from an adapter of this step.
        manager = self._runner.lora_manager
        adapter = manager._load_adapter(lora)
        manager._adapter_manager._create_merged_loras_inplace(adapter)
        return adapter

    def tensors(self, adapter: Any) -> list[tuple[str, Any]]:
        """vLLM has multiplied each module's scaling into them."""
        modules = [*adapter.loras.items(), *getattr(adapter, "modules_to_save", {}).items()]
        return [
            (f"{name} {field} {number}", tensor)
            for name, module in modules
            for field, value in vars(module).items()
            for number, tensor in enumerate(value if isinstance(value, list) else [value])
            if hasattr(tensor, "data_ptr")
        ]


def connectors_in_multi_connector() -> list[str]:
    """In a class method: the names of all in the `MultiConnector` that has called it, if any."""
    configs = (getattr(config, "kv_transfer_config", None) for config in _callers("vllm_config"))
    return [
        child.get("kv_connector")
        for config in configs
        if config and config.kv_connector == "MultiConnector"
        for child in config.kv_connector_extra_config.get("connectors", ())
    ]


def settings_being_read(given: dict[str, Any]) -> dict[str, Any] | None:
    """In a class method: what `given` will become, or None unless vLLM is reading its config.

    It applies `--kv-offloading-size` only after it has last asked the connector anything.
    """
    from vllm.config import VllmConfig

    config = next((c for c in _callers("self") if isinstance(c, VllmConfig)), None)
    if config is None:
        return None
    size = config.cache_config.kv_offloading_size
    return given if size is None else given | {"cpu_bytes_to_use": size * (1 << 30)}


def outer_failure_policy(connector: object) -> str | None:
    """In a worker: the load failure policy of a `MultiConnector` that holds `connector`."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    if not has_kv_transfer_group() or get_kv_transfer_group() is connector:
        return None
    return str(get_kv_transfer_group()._kv_transfer_config.kv_load_failure_policy)


def stop_engines() -> None:
    """Shut down this process's engines as their clients would, which heed the timeout."""
    for finalizer in list(finalize._registry):  # type: ignore[attr-defined]
        if (parts := finalizer.peek()) and type(parts[1]).__name__ == "BackgroundResources":
            finalizer()


def fail_waiting_request(request: Request, reason: str) -> None:
    """End a waiting request with an error.

    vLLM gives connectors no call for this. The one error that it takes from its waiting queue is
    that of a grammar, so the reason is delivered as such.
    """
    from vllm.v1.request import RequestStatus
    from vllm.v1.structured_output.request import StructuredOutputRequest

    structured = StructuredOutputRequest(params=None)
    structured.grammar = RuntimeError(reason)
    request.structured_output_request = structured  # type: ignore[attr-defined]
    request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR


# Connectors may share a pool, and each must learn of its reset.
_RESETS: WeakKeyDictionary[BlockPool, int] = WeakKeyDictionary()


class ResetCounter:
    """vLLM tells a connector nothing of a reset of the device alone.

    But a reset clears the token count of every block, and nothing else clears the null block's.
    So a count of 0 is left there, which vLLM reads as it does none.
    """

    def __init__(self, pool: BlockPool) -> None:
        self._pool, self._null_block, self._seen = pool, pool.blocks[0], 0
        self.has_risen()

    def has_risen(self) -> bool:
        """Since the last call."""
        if self._null_block.block_hash_num_tokens is None:
            self._null_block.block_hash_num_tokens = 0
            _RESETS[self._pool] = _RESETS.get(self._pool, 0) + 1
        before, self._seen = self._seen, _RESETS[self._pool]
        return self._seen != before


class ResetWatch:
    """Finds the step whose KV events tell of a reset of the device."""

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool
        self._queue = pool.kv_event_queue

    def was_cleared(self) -> bool:
        """In `take_events`, when the pool has just given up its list for a new one."""
        taken, self._queue = self._queue, self._pool.kv_event_queue
        return any(type(event).__name__ == "AllBlocksCleared" for event in taken)
