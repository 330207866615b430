"""Prints what our connector makes of real models' tensors, on the H100 that vLLM is shown."""

from .build import build  # isort: skip

import json

from vllm_kv_offload_plugin.config import Settings
from vllm_kv_offload_plugin.handlers.pages import DevicePages
from vllm_kv_offload_plugin.vllm.groups import describe_model
from vllm_kv_offload_plugin.vllm.registration import register
from vllm_kv_offload_plugin.vllm.tensors import find_pages, stored_regions

from .cases import Recipe


def ours(**settings):
    extra = {"cpu_bytes_to_use": "1GiB", **settings}
    return {
        "kv_connector": "KVOffloadConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra,
    }


BESIDE_VLLMS = {
    "kv_connector": "MultiConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {
        "connectors": [ours(), ours(cpu_bytes_to_use=1) | {"kv_connector": "OffloadingConnector"}]
    },
}
LLAMA = Recipe("llama-3.1-8b", kv_transfer_config=ours())
LAYOUTS = {
    "plain": LLAMA,
    "chosen": LLAMA._replace(layout="LBNHC"),
    "tiers": LLAMA._replace(
        kv_transfer_config=ours(secondary_tiers=[{"type": "fs", "root_dir": "/absent"}])
    ),
    "multi": LLAMA._replace(kv_transfer_config=BESIDE_VLLMS),
    "split": Recipe("deepseek-v3", "fp8", tp=8, block_size=128, kv_transfer_config=ours()),
    "hybrid": Recipe("kimi-linear-48b", "fp8", tp=2, kv_transfer_config=ours()),
}
PADDED = {
    "mamba": Recipe("qwen3-next-80b", tp=2),
    "unsplit": Recipe("deepseek-v4"),
    "split": Recipe("deepseek-v4", "fp8", block_size=512),
}


def block_bytes(recipe):
    """For each group: vLLM's pages, what we copy, what a record holds, and the views' bytes."""
    config, kv_config, caches = build(recipe, "cpu")
    model = describe_model(config, kv_config, Settings(cpu_bytes_to_use=1))
    pages = find_pages(model, kv_config, caches)
    stored = stored_regions(config, model, kv_config, pages)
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
    layouts = {name: build(recipe)[1].kv_cache_layout for name, recipe in LAYOUTS.items()}
    sizes = {name: block_bytes(recipe) for name, recipe in PADDED.items()}
    print(json.dumps({"layouts": layouts, "sizes": sizes}))
