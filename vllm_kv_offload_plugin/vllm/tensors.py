"""vLLM's KV tensors as whole pages, and which of their bytes the tiers store."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import KVCacheConfig, MambaSpec
from vllm.v1.worker.utils import select_common_block_size

from ..handlers.pages import DevicePages
from . import compat
from .model import Model

_LAYERS_APART = ("LBNHC", "LBHNC")


def find_pages(
    model: Model, kv_cache_config: KVCacheConfig, kv_caches: Mapping[str, Any]
) -> DevicePages:
    """Where vLLM has an extensible KV cache, a plain one is made to look like it.

    Their pages hold the same bytes, so engines with either may then share a tier.
    """
    like_extensible = not current_platform.is_cpu()
    groups = [
        [
            (_unsigned(tensor, spec) if like_extensible else tensor, size)
            for name, spec in specs.items()
            for tensor, size in _sized(kv_caches[name], spec.page_size_bytes)
        ]
        for specs in layer_specs(model, kv_cache_config)
    ]
    return DevicePages(
        [[tensor for tensor, _ in group] for group in groups],
        kv_cache_config.num_blocks,
        next((tensor.device for group in groups for tensor, _ in group), torch.device("cpu")),
        page_bytes=[[size for _, size in group] for group in groups],
        in_layer_order=like_extensible and kv_cache_config.kv_cache_layout in _LAYERS_APART,
    )


def _unsigned(tensor: torch.Tensor, spec: Any) -> torch.Tensor:
    """A Mamba page has no type of its own, so it shows that of the cache's buffer."""
    is_raw = tensor.dtype == torch.int8 and getattr(spec, "dtype", None) is None
    return tensor.view(torch.uint8) if is_raw else tensor


def layer_specs(model: Model, kv_cache_config: KVCacheConfig) -> list[dict[str, Any]]:
    return [compat.layer_specs(kv_cache_config.kv_cache_groups[i]) for i in model.vllm_group_ids]


def _sized(cache: Any, page_bytes: int) -> Iterator[tuple[torch.Tensor, int]]:
    """A layer is one tensor, or several: parts of one page, or each in memory of its own."""
    first, *others = [cache] if isinstance(cache, torch.Tensor) else cache
    is_one_page = all(0 <= tensor.data_ptr() - first.data_ptr() < page_bytes for tensor in others)
    yield first, page_bytes if is_one_page else 0
    yield from ((tensor, 0) for tensor in others)


def stored_regions(
    vllm_config: VllmConfig, model: Model, kv_cache_config: KVCacheConfig, pages: DevicePages
) -> list[Sequence[torch.Tensor]]:
    """For each group, the regions that its records hold: no padding, unless KV may lie in it."""
    modules = vllm_config.compilation_config.static_forward_context
    return [
        pages.regions[group]
        if any(may_use_padding(spec, modules.get(name)) for name, spec in specs.items())
        else pages.shown_regions(group)
        for group, specs in enumerate(layer_specs(model, kv_cache_config))
    ]


def may_use_padding(spec: Any, layer: Any) -> bool:
    """A backend that splits a padded page into kernel blocks spreads them over all of it."""
    if isinstance(spec, MambaSpec) or not getattr(spec, "page_size_padded", None):
        return False
    try:
        kernel_tokens = select_common_block_size(
            spec.block_size, [layer.get_attn_backend()], [spec]
        )
    except (AttributeError, ValueError):  # The layer does not say.
        return True
    return bool(kernel_tokens != spec.block_size)
