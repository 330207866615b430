"""Attention over a paged KV cache."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from .registry import kernel


@kernel
def get_scheduler_metadata(*args, **kwargs):
    return torch.empty(0)


@kernel
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *unused):
    """The caches are [block, kv head, token in block, head size]."""
    block_size = key_cache.shape[2]
    rows = (slots[: len(key)] >= 0).nonzero().squeeze(1)
    block, offset = slots[rows] // block_size, slots[rows] % block_size
    key_cache[block, :, offset] = key[rows]
    value_cache[block, :, offset] = value[rows]


@kernel
def cpu_attention_with_kv_cache(
    query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal,
    alibi_slopes, window, block_table, softcap, *unused,
):  # fmt: skip
    assert causal and alibi_slopes is None and not softcap
    block_size = key_cache.shape[2]
    bounds = query_start_loc.tolist()
    for row, (start, end) in enumerate(pairwise(bounds)):
        if start == end:
            continue
        length = int(seq_lens[row])
        query_pos = torch.arange(length - (end - start), length)[:, None]
        first = max(0, length - (end - start) - window + 1) if window > 0 else 0
        key_pos = torch.arange(first, length)
        block, offset = block_table[row, key_pos // block_size].long(), key_pos % block_size
        mask = key_pos <= query_pos
        if window > 0:
            mask &= key_pos > query_pos - window
        output[start:end] = F.scaled_dot_product_attention(
            query[start:end].transpose(0, 1)[None],
            key_cache[block, :, offset].transpose(0, 1)[None],
            value_cache[block, :, offset].transpose(0, 1)[None],
            attn_mask=mask,
            scale=scale,
            enable_gqa=True,
        )[0].transpose(0, 1)


@kernel
def mla_decode_kvcache(output, query, cache, scale, block_table, seq_lens):
    """The cache is [block, token in block, latent + rope]. The latent part is the value too."""
    block_size = cache.shape[1]
    for row, length in enumerate(seq_lens.tolist()):
        position = torch.arange(length)
        keys = cache[block_table[row, position // block_size].long(), position % block_size].float()
        weights = (query[row].float() @ keys.T * scale).softmax(dim=-1)
        output[row] = weights @ keys[:, : output.shape[-1]]
