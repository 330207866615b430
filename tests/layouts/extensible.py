"""vLLM's extensible KV cache, its default on a GPU, with host memory for the driver's."""

import copy
import ctypes
import mmap
from types import SimpleNamespace
from unittest import mock

import torch
from vllm.utils import extensible_tensor
from vllm.v1.worker import extensible_kv_cache as vllms
from vllm.v1.worker.gpu import attn_utils

_GRANULE = 2 << 20


class _Reservation:
    granularity = _GRANULE
    committed_bytes = 0
    live = []  # noqa: RUF012  The views hold only addresses.

    def __init__(self, size, *args, **kwargs):
        self.live.append(memory := mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
        self.base_ptr = ctypes.addressof(ctypes.c_char.from_buffer(memory))

    def ensure_committed_range(self, start, end):
        """The kernel commits a page when it is first touched."""


def _view(address, size, device_index):
    return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


def extend(config, planned, runners, attention_groups, kernel_block_sizes):
    """What the connector is built with, and given, once vLLM has committed all blocks but one."""
    layout = config.cache_config.get_resolved_kv_cache_layout()
    planned, runners = (
        vllms.pad_kv_cache_segments(c, layout, _GRANULE) for c in (planned, runners)
    )
    with (
        mock.patch.multiple(
            extensible_tensor, _VirtualBuffer=_Reservation, uint8_tensor_from_ptr=_view
        ),
        mock.patch.object(vllms, "ensure_kv_transfer_initialized") as build_connector,
        mock.patch.object(vllms, "get_kv_connector") as register,
    ):
        cache = vllms.ExtensibleKVCache(runners, torch.device("cuda", 0), layout)
        caches = attn_utils.init_kv_cache(
            config.compilation_config.static_forward_context,
            runners,
            torch.device("cpu"),
            kernel_block_sizes,
            config,
            attn_groups=[g for group in attention_groups for g in group],
            allocate=cache.allocate,
        )
        runner = SimpleNamespace(
            extensible_kv_cache=cache,
            vllm_config=config,
            cache_config=config.cache_config,
            compilation_config=config.compilation_config,
            kv_cache_config=copy.copy(runners),
            kernel_block_sizes=kernel_block_sizes,
            attn_groups=attention_groups,
            kv_caches_by_layer=caches,
            device=torch.device("cpu"),
            speculator=None,
            output_copy_stream=None,
        )
        vllms.extend_kv_cache(runner, planned, planned.num_blocks - 1)
    given = next(value for value in register.call_args.args if isinstance(value, dict))
    return build_connector.call_args.args[1], given
