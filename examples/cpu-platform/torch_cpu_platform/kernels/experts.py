"""Mixture-of-experts layers with SiLU, whose experts may be spread over several ranks."""

import torch
import torch.nn.functional as F

from .registry import kernel


@kernel
def prepack_moe_weight(weight, packed, isa):
    packed.copy_(weight)


def apply_experts(
    self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, global_num_experts,
    expert_map, *unused, **more,
):  # fmt: skip
    """In place of vLLM's call of its kernel, which is not told which experts this rank has."""
    assert activation.value == "silu" and self.w1_bias is None
    own_ids = topk_ids if expert_map is None else expert_map[topk_ids.long()]
    total = torch.zeros_like(hidden_states)
    for expert in range(len(w1)):
        rows, choices = (own_ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(hidden_states[rows], w1[expert]).chunk(2, dim=-1)
        result = F.linear(F.silu(gate) * up, w2[expert]) * topk_weights[rows, choices, None]
        total.index_add_(0, rows, result.to(total.dtype))
    output.copy_(total)


def all_gatherv(self, tensors, dim=0, sizes=None):
    """For a communicator. Each rank has its own number of tokens."""
    parts = [None] * self.world_size
    torch.distributed.all_gather_object(parts, [t.clone() for t in tensors], self.cpu_group)
    return [torch.cat(own, dim) for own in zip(*parts, strict=True)]


def reduce_scatterv(self, tensor, dim=0, sizes=None):
    total = tensor.clone()
    torch.distributed.all_reduce(total, group=self.cpu_group)
    return total.split(sizes, dim)[self.rank_in_group]
