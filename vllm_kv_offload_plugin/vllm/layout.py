"""Asks vLLM for a KV layout in which a block's layers lie side by side, and so are one copy."""

import torch
from vllm.config import VllmConfig

from ..config import Settings
from . import internals

# Every NVIDIA backend that has a fixed kernel block can run these without splitting them.
_UNSPLIT_BLOCK_TOKENS = (16, 32, 64)


def preferred_layout(config: VllmConfig, settings: Settings) -> str | None:
    """vLLM ignores this if the user has chosen a layout, or if a backend lacks it.

    But it takes it, and then fails to start, if a backend must split each block into smaller ones.
    Whether one must is not known yet, so only set-ups in which none does get a preference.
    """
    model, cache, drafts = config.model_config, config.cache_config, config.speculative_config
    may_split = (
        model.is_hybrid
        or model.is_attention_free
        or model.is_encoder_decoder
        or (cache.user_specified_block_size and cache.block_size not in _UNSPLIT_BLOCK_TOKENS)
        or (drafts and not drafts.method.startswith(("ngram", "suffix")))
        or torch.version.hip
    )
    if (
        may_split
        or config.device_config.device_type != "cuda"
        # The layout is part of every stored key, so a new one would leave the tiers cold.
        or settings.secondary_tiers
        # It refuses to start if two of its connectors prefer different layouts.
        or internals.is_asked_by_multi_connector()
    ):
        return None
    return "BLHNC"
