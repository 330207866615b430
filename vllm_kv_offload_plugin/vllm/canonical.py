"""`canonical_layout`: cuts a block into its KV heads, whose records then fit any TP size."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig

from ..handlers.pages import DevicePages, places_of_head
from ..logs import logger
from ..storage.format.catalog import Namespace
from ..storage.records.pool_bytes import Places
from ..worker.checkpoints import UnknownWeightsError, digest_on_each_host
from ..worker.identity import digest
from ..worker.ranks import Peers
from . import identity
from .model import Model
from .tensors import layer_specs, may_use_padding

# With these, the weights in memory come from the checkpoint's safetensors files.
_PLAIN_LOADERS = ("auto", "hf", "safetensors", "fastsafetensors", "runai_streamer")


class _UnsharedError(Exception):
    """Its message is the reason."""


class Head(NamedTuple):
    """The same at every TP size. The one latent of an MLA layer is head 0 of 1."""

    number: int
    of: int


class Slice(NamedTuple):
    layers: list[Any]
    """Describes the layers that have this head."""
    places: list[list[range]]


def canonical_slices(
    config: VllmConfig,
    kv_cache_config: KVCacheConfig,
    model: Model,
    pages: DevicePages,
    peers: Peers,
) -> list[tuple[Namespace, Places]] | None:
    """Every worker calls this. None, with a warning, if the records must keep this TP size."""
    slices, reason = {}, None
    try:
        slices = cut_by_head(config, kv_cache_config, model, pages, peers.rank)
    except _UnsharedError as error:
        reason = str(error)
    try:
        if reason := next(filter(None, peers.gather(reason)), None):
            raise _UnsharedError(reason)
        weights = [digest_on_each_host(*where, peers) for where in _checkpoints(config)]
    except (_UnsharedError, UnknownWeightsError) as error:
        if peers.rank == 0:
            logger.warning(
                "canonical_layout has no effect: %s. Only engines of this TP size share its "
                "stored KV.",
                error,
            )
        return None
    settings = identity.describe_settings(config, kv_cache_config, model, pages, has_tp=False)
    name, label = digest([settings, weights]), identity.label(config, "any TP")
    return [
        (Namespace(name, digest([head, own.layers]), label), own.places)
        for head, own in slices.items()
    ]


def _checkpoints(config: VllmConfig) -> Sequence[tuple[str, str | None]]:
    if (loader := str(config.load_config.load_format)) not in _PLAIN_LOADERS:
        raise _UnsharedError(f"with --load-format {loader}, the weights may not be the files'")
    draft = config.speculative_config and config.speculative_config.draft_model_config
    models = filter(None, [config.model_config, draft])
    return list(dict.fromkeys((model.model, model.revision) for model in models))


def cut_by_head(
    config: VllmConfig, kv_cache_config: KVCacheConfig, model: Model, pages: DevicePages, rank: int
) -> dict[Head, Slice]:
    parallel, modules = config.parallel_config, config.compilation_config.static_forward_context
    if parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1:
        raise _UnsharedError("context parallelism spreads a block's tokens over the ranks")
    tp, groups = parallel.tensor_parallel_size, layer_specs(model, kv_cache_config)
    slices: dict[Head, Slice] = defaultdict(lambda: Slice([], [[] for _ in groups]))
    for group, specs in enumerate(groups):
        if not all(isinstance(spec, AttentionSpec) for spec in specs.values()):
            raise _UnsharedError("the TP size shapes a Mamba state, and the blocks beside it")
        views = pages.layers[group]
        for layer, (name, spec) in enumerate(specs.items()):
            total = spec.max_tp_shards or config.model_config.get_total_num_kv_heads()
            view, is_whole = views[layer], spec.max_tp_shards == 1
            if len(views) != len(specs) or may_use_padding(spec, modules.get(name)):
                raise _UnsharedError(f"the page of layer {name} is in several parts")
            if spec.num_kv_heads != max(total // tp, 1):
                raise _UnsharedError(f"layer {name} has another number of KV heads than the model")
            if not _shows_heads(spec, view, is_whole):
                raise _UnsharedError(f"the backend or the KV dtype packs the heads of {name}")
            for own in range(spec.num_kv_heads):
                found = slices[Head(rank % tp * total // tp + own, total)]
                shape = view.shape[1], *view.shape[3:]
                backend = identity.backend_of(config, name)
                found.layers.append((group, name, backend, view.dtype, shape))
                found.places[group] += places_of_head(pages, group, layer, own)
    return slices


def _shows_heads(spec: Any, view: torch.Tensor, is_whole: bool) -> bool:
    """Whether each head's KV is its own part of the tensor, with no scales or such in between."""
    if view.dim() != 5 or view.shape[2] != spec.num_kv_heads or view.stride(4) != 1:
        return False
    content_bytes = (spec.head_size + spec.head_size_v) * spec.dtype.itemsize
    is_dense = spec.num_head_slots is None and view.shape[4] * view.itemsize == content_bytes
    return is_whole or (is_dense and not spec.kv_quant_mode.is_per_token_head)
