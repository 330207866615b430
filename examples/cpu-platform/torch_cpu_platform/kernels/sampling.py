"""Choose tokens from logits."""

import torch

from .registry import kernel


@kernel
def gumbel_sample_cpu(logits, idx_mapping, temperature, seeds, positions, scales, *unused):
    tokens = logits.argmax(dim=-1)
    for row in temperature[idx_mapping.long()].nonzero().flatten().tolist():
        state = int(idx_mapping[row])
        generator = torch.Generator().manual_seed(hash((int(seeds[state]), int(positions[row]))))
        chances = (logits[row].float() / (temperature[state] if scales else 1)).softmax(dim=-1)
        tokens[row] = torch.multinomial(chances, 1, generator=generator)
    return tokens


@kernel
def cpu_topk_sampling(logits, k):
    for row, count in zip(logits, k.tolist(), strict=True):
        row[row < row.topk(count).values[-1]] = -torch.inf


@kernel
def cpu_topp_sampling(logits, p):
    chances, order = logits.softmax(dim=-1).sort(descending=True)
    is_beyond = chances.cumsum(dim=-1) - chances > p[:, None]
    logits[is_beyond.scatter(1, order, is_beyond)] = -torch.inf


@kernel
def cpu_topk_topp_sampling(logits, k, p):
    cpu_topk_sampling(logits, k)
    cpu_topp_sampling(logits, p)


@kernel
def apply_logit_bias_cpu(
    logits, idx_mapping, positions, num_allowed, allowed, num_biased, biased, biases, min_lens,
    num_stops, restores, stops, restores_any,
):  # fmt: skip
    assert not restores_any, "min_tokens with structured outputs is not covered"
    for row, state, position in zip(logits, idx_mapping.tolist(), positions.tolist(), strict=True):
        if count := int(num_allowed[state]):
            is_barred = torch.ones_like(row, dtype=torch.bool)
            is_barred[allowed[state, :count]] = False
            row[is_barred] = -torch.inf
        row[biased[state, : num_biased[state]]] += biases[state, : num_biased[state]]
        if position + 1 < min_lens[state]:
            row[stops[state, : num_stops[state]]] = -torch.inf
