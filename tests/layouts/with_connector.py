"""Prints what our connector makes of real models' tensors, on the H100 that vLLM is shown."""

from .build import build  # isort: skip

import gc
import json

from vllm_kv_offload_plugin.cache.frames import choose_frames
from vllm_kv_offload_plugin.config import Settings
from vllm_kv_offload_plugin.handlers.cuda.handler import CudaHandler
from vllm_kv_offload_plugin.handlers.pages import DevicePages
from vllm_kv_offload_plugin.handlers.pool import HostPool
from vllm_kv_offload_plugin.handlers.proof import open_proven_handler
from vllm_kv_offload_plugin.vllm import identity
from vllm_kv_offload_plugin.vllm.groups import describe_model
from vllm_kv_offload_plugin.vllm.registration import register
from vllm_kv_offload_plugin.vllm.tensors import find_pages, stored_regions

from ..gpu.devices import simulated
from .cases import Recipe

OURS = {
    "kv_connector": "KVOffloadConnector",
    "kv_role": "kv_producer",
    "kv_connector_extra_config": {"cpu_bytes_to_use": "1GiB"},
}
_SKIPPED = (("kv_cache_dtype_skip_layers", ["0", "5"]),)
# Those that skip layers do not start if a connector asks for the blocks to be outermost.
STARTS = {
    "llama": Recipe("llama-3.1-8b"),
    "gemma": Recipe("gemma-4-31b", "fp8", more=_SKIPPED),
    "deepseek": Recipe("deepseek-v3.2", "fp8", tp=8, more=_SKIPPED),
}
EXTENSIBLE = {
    "full": Recipe("llama-3.1-8b", "fp8", tp=8),
    "blocks outermost": Recipe("gpt-oss-120b", "fp8", tp=2, layout="BLNHC"),
    "mamba": Recipe("qwen3-next-80b", "fp8", tp=4, backend="FLASHINFER"),
    "index": Recipe("deepseek-v3.2", "fp8", tp=8),
    "split": Recipe("deepseek-v4", "fp8", block_size=512),
}
PADDED = {
    "mamba": Recipe("qwen3-next-80b", tp=2),
    "unsplit": Recipe("deepseek-v4"),
    "split": Recipe("deepseek-v4", "fp8", block_size=512),
}


def open_pages(recipe):
    config, kv_config, caches = build(recipe, "cpu")
    model = describe_model(config, kv_config, Settings(cpu_bytes_to_use=1))
    pages = find_pages(model, kv_config, caches)
    return config, kv_config, caches, model, pages, stored_regions(config, model, kv_config, pages)


def layouts(recipe):
    """Without the connector, and with it."""
    return [build(recipe._replace(kv_transfer_config=c))[1].kv_cache_layout for c in (None, OURS)]


def records(recipe):
    """What names a record, where its parts come from, and which handler passes its proof."""
    config, kv_config, _, model, pages, stored = open_pages(recipe)
    engine = identity.describe(config, kv_config, model, pages, stored)
    block_frames, (frame_bytes,) = choose_frames([pages.block_bytes])
    pool = HostPool(max(block_frames), frame_bytes, block_frames)
    with simulated():
        handler = open_proven_handler(CudaHandler, pages, pool)
        handler.shutdown()

    def source(region, layers):
        distances = (region.data_ptr() - layer.data_ptr() for layer in layers)
        return min((gap, layer) for layer, gap in enumerate(distances) if gap >= 0)

    return {
        "description": repr([engine.settings, engine.pages]),
        "sources": [[source(r, pages.layers[n]) for r in group] for n, group in enumerate(stored)],
        "handler": type(handler).__name__,
    }


def block_bytes(recipe):
    """For each group: vLLM's pages, what we copy, what a record holds, and the views' bytes."""
    _, kv_config, caches, model, pages, stored = open_pages(recipe)
    views = [[caches[name] for name in names] for names in model.layer_names]
    shown = DevicePages(views, pages.num_blocks, pages.device).regions
    return {
        "pages": [kv_config.kv_cache_groups[i].page_size_bytes for i in model.vllm_group_ids],
        "copied": pages.block_bytes,
        "stored": [[region.shape[1] for region in group] for group in stored],
        "shown": [[region.shape[1] for region in group] for group in shown],
    }


if __name__ == "__main__":
    register()
    gc.freeze()
    found = {
        "layouts": {name: layouts(recipe) for name, recipe in STARTS.items()},
        "sizes": {name: block_bytes(recipe) for name, recipe in PADDED.items()},
        "records": {
            name: [records(recipe._replace(is_extensible=is_so)) for is_so in (False, True)]
            for name, recipe in EXTENSIBLE.items()
        },
    }
    print(json.dumps(found))
