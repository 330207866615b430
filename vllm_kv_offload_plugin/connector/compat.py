"""All that differs between the supported versions of vLLM, and all use of its private parts."""

import inspect
from importlib.metadata import version
from typing import Any, NamedTuple

from ..config import ConfigError

SUPPORTED = ("0.34", "0.35")


def _installed_release() -> str:
    installed = version("vllm")
    release = ".".join(installed.split(".")[:2])
    if release not in SUPPORTED:
        raise ConfigError(
            f"vllm-kv-offload-plugin supports vLLM {' and '.join(SUPPORTED)}, but {installed} is "
            f"installed. Install 'vllm=={SUPPORTED[-1]}.*', or a plugin release that supports it."
        )
    return release


# Checked on import, before a name that another version lacks can raise something obscure.
RELEASE = _installed_release()


class GroupFacts(NamedTuple):
    manager_class: type
    block_size: int
    dcp_sharded: bool
    window_reach: int
    attention_chunk_size: int


def group_facts(group: Any) -> GroupFacts:
    if RELEASE == "0.35":
        chunk_size = getattr(group.manager_config.params, "attention_chunk_size", 0)
        return GroupFacts(
            group.manager_cls,
            group.block_size,
            group.dcp_sharded,
            group.sliding_window_reach,
            chunk_size,
        )
    from vllm.v1.kv_cache_spec_registry import KVCacheSpecRegistry

    spec = group.kv_cache_spec
    layer_spec = next(iter(getattr(spec, "kv_cache_specs", {}).values()), spec)
    return GroupFacts(
        KVCacheSpecRegistry.get_manager_class(layer_spec, group.role) or type(layer_spec),
        spec.block_size,
        spec.dcp_sharded,
        getattr(layer_spec, "num_retained_tokens", 0),
        getattr(layer_spec, "attention_chunk_size", 0),
    )


def layer_specs(group: Any) -> dict[str, Any]:
    """The spec of each of a group's layers on this pipeline stage, in the layers' order."""
    holder = group if RELEASE == "0.35" else group.kv_cache_spec
    specs = getattr(holder, "kv_cache_specs", {})
    return {name: specs.get(name, holder) for name in group.layer_names}


def event_spec(group: Any) -> tuple[str, int | None]:
    """A group's kind and sliding window, as the device's own KV events give them."""
    if RELEASE == "0.35":
        from vllm.v1.core.single_type_kv_cache_manager import get_kv_cache_kind

        config = group.manager_config
        kind = get_kv_cache_kind(config, group.distinct_specs)
        return kind.value, getattr(config.params, "sliding_window", None)
    from vllm.v1 import kv_cache_interface as specs

    spec = group.kv_cache_spec
    return specs.get_kv_cache_spec_kind(spec).value, specs.get_kv_cache_spec_sliding_window(spec)


def mislabels_mamba_states(mamba_block: int, smallest_block: int) -> bool:
    """0.34 ends prefill steps on the smallest block, and may cache a mid-block state as whole."""
    return RELEASE == "0.34" and smallest_block < mamba_block


def holds_decode_state(manager: Any, request: Any, processed: int, tokens: int) -> bool:
    """Whether a Mamba table's block that ends at `tokens`, past the prompt, has that state."""
    if RELEASE == "0.34":
        # It keeps no earlier state, and with drafts the running one may be in another block.
        return processed == tokens and not manager.num_speculative_blocks
    index = manager._decode_resume_block_idx(
        request.request_id, processed, request.num_prompt_tokens
    )
    return bool(manager.keep_decode_resume_state and index == tokens // manager.block_size - 1)


def outer_failure_policy(connector: Any) -> str | None:
    """In a worker: the load failure policy of a `MultiConnector` that holds `connector`."""
    from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group

    if not has_kv_transfer_group() or get_kv_transfer_group() is connector:
        return None
    return str(get_kv_transfer_group()._kv_transfer_config.kv_load_failure_policy)


def find_model_runner() -> Any:
    """While the KV caches are registered: the model runner that is doing it, or None.

    vLLM hands a connector no reference to the model, so it is taken from the callers.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for name in ("self", "runner"):
            if hasattr(type(candidate := frame.f_locals.get(name)), "get_model"):
                return candidate
    return None


def models_of(runner: Any) -> list[Any]:
    draft = runner.get_draft_model() if hasattr(runner, "get_draft_model") else None
    return [runner.get_model(), *([] if draft is None else [draft])]


def registered_metric(name: str) -> Any:
    """The collector of that name, if another connector in this process has made one."""
    from prometheus_client import REGISTRY

    return REGISTRY._names_to_collectors.get(name)


def fail_waiting_request(request: Any, reason: str) -> None:
    """End a waiting request with an error.

    vLLM gives connectors no call for this. The one error that it takes from its waiting queue is
    that of a grammar, so the reason is delivered as such.
    """
    from vllm.v1.request import RequestStatus
    from vllm.v1.structured_output.request import StructuredOutputRequest

    request.structured_output_request = StructuredOutputRequest(params=None)
    request.structured_output_request.grammar = RuntimeError(reason)
    request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR
