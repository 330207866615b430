"""A case's line of the fixture."""

from .build import start  # isort: skip

import json
from typing import Any
from unittest import mock

import torch
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.worker import OffloadingConnectorWorker
from vllm.v1.kv_offload.base import GPULoadStoreSpec
from vllm.v1.kv_offload.pointer_utils import resolve_device_pointers

from vllm_kv_offload_plugin.vllm import compat

from .cases import RELEASE, Recipe


def record(recipe: Recipe) -> str:
    # vLLM's connector tells layers apart by their addresses, which meta tensors lack.
    config, kv_cache_config, kv_caches, attention_groups = start(recipe, "cpu")
    peer = _peer_copies(config, kv_cache_config, kv_caches)
    groups = []
    for index, group in enumerate(kv_cache_config.kv_cache_groups):
        facts = compat.group_facts(group)
        specs = {name: _spec(group, name) for name in group.layer_names}
        kernel_blocks = {
            name: facts.block_size // (each.kernel_block_size or facts.block_size)
            for each in attention_groups[index]
            for name in each.layer_names
        }
        groups.append(
            {
                "manager": facts.manager_class.__name__,
                "block_tokens": facts.block_size,
                "is_cacheable": index in kv_cache_config.prefix_cacheable_group_ids,
                "aliases": len(kernel_blocks) - len(group.layer_names),
                "peer_pieces": len(peer[index]) if index in peer else None,
                "peer_bytes": sum(peer[index]) if index in peer else None,
                "tensors": [
                    _tensor(tensor, spec, kv_caches) | {"kernel_blocks": kernel_blocks[first]}
                    for tensor in kv_cache_config.kv_cache_tensors
                    if (spec := specs.get(first := tensor.layers[0]))
                ],
            }
        )
    case = {
        "name": recipe.name,
        "model": recipe.model,
        "layout": kv_cache_config.kv_cache_layout,
        "is_forced": False,
        "num_blocks": kv_cache_config.num_blocks,
        "buffer_bytes": kv_cache_config.kv_cache_tensors[0].size,
        "specs_from": f"vLLM {RELEASE}",
        "backends": sorted({g.backend.get_name() for group in attention_groups for g in group}),
        "groups": groups,
    }
    return json.dumps(case, separators=(",", ":"))


def _spec(group: Any, layer: str) -> Any:
    owner = group.kv_cache_spec if RELEASE == "0.34" else group
    return getattr(owner, "kv_cache_specs", {}).get(layer, owner)


def _tensor(tensor: Any, spec: Any, kv_caches: dict[str, torch.Tensor]) -> dict[str, Any]:
    first = kv_caches[tensor.layers[0]]
    for layer, name in enumerate(tensor.layers):
        view = kv_caches[name]
        assert (view.dtype, view.shape, view.stride()) == (first.dtype, first.shape, first.stride())
        assert view.storage_offset() * view.itemsize == tensor.offset + layer * tensor.layer_stride
    return {
        "layers": len(tensor.layers),
        "offset": tensor.offset,
        "layer_stride": tensor.layer_stride,
        "block_stride": tensor.block_stride,
        "page_bytes": spec.page_size_bytes,
        "content_bytes": spec.num_heads * spec.num_states * spec.state_content_size_bytes,
        "dtype": str(first.dtype).removeprefix("torch."),
        "shape": first.shape,
        "stride": first.stride(),
    }


def _peer_copies(config: Any, kv_cache_config: Any, kv_caches: dict) -> dict[int, list[int]]:
    """For each group that vLLM's connector offloads, the sizes of one block's copies."""
    spec = mock.Mock(replicated_layout=False)
    try:
        OffloadingConnectorWorker(spec, config, kv_cache_config).register_kv_caches(kv_caches)
    except NotImplementedError:
        return {}
    (registered,) = spec.get_worker.call_args.args
    group_ids = kv_cache_config.prefix_cacheable_group_ids
    copies = {}
    for group_id in group_ids:
        block = GPULoadStoreSpec([1], [int(i == group_id) for i in group_ids], [0] * len(group_ids))
        copies[group_id] = resolve_device_pointers(block, registered).sizes.tolist()
    return copies
