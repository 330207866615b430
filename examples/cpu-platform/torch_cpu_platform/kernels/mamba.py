"""Mamba-2's convolution and recurrence."""

from itertools import pairwise

import torch
import torch.nn.functional as F

from .registry import kernel


@kernel
def causal_conv1d_update_cpu_vec(
    x, conv_state, weight, bias, activation, state_indices, query_start_loc, pad
):
    """One decode token a request; the state is [block, channel, history]."""
    rows = state_indices.flatten().long()
    history = weight.shape[1] - 1
    window = torch.cat([conv_state[rows, :, :history], x.reshape(len(rows), -1, 1)], dim=-1)
    conv_state[rows, :, :history] = window[..., 1:]
    out = (window * weight).sum(-1) + (0 if bias is None else bias)
    return (F.silu(out) if activation else out).reshape(x.shape)


def _ssm_step(state, x, dt, A, B, C, D, z):
    """Advance `state`, [head, dim, n], by one token in place, and read it out."""
    heads_per_group = len(x) // len(B)
    B, C = (m.repeat_interleave(heads_per_group, dim=0)[:, None] for m in (B, C))
    state.mul_(torch.exp(dt[..., None] * A)).add_((dt * x)[..., None] * B)
    out = (state * C).sum(-1) + (0 if D is None else D * x)
    return out if z is None else out * F.silu(z)


def mamba_scan(
    x, dt, A, B, C, chunk_size, out, *, D, z, dt_bias, initial_states, seq_idx,
    cu_chunk_seqlens, last_chunk_indices, return_intermediate_states, state_dtype, **unused,
):  # fmt: skip
    """Mamba-2 prefill. vLLM's CPU version omits the per-chunk states of prefix caching."""
    assert z is None
    dt = F.softplus(dt.float() + dt_bias)
    shape = (len(last_chunk_indices), *x.shape[1:], B.shape[-1])
    states = torch.zeros(shape) if initial_states is None else initial_states.float().clone()
    bounds, after_chunk = cu_chunk_seqlens.tolist(), []
    for sequence, (start, end) in zip(seq_idx.tolist(), pairwise(bounds), strict=False):
        for t in range(start, end):
            out[t] = _ssm_step(
                states[sequence], x[t], dt[t, :, None], A[:, None, None], B[t], C[t], D[:, None], z
            )
        after_chunk.append(states[sequence].clone())
    return (torch.stack(after_chunk) if return_intermediate_states else states).to(state_dtype)


def export_mamba_checkpoints(
    self, checkpoint, *, raw_qkv, conv_state, cu_seqlens, recurrent_checkpoint,
    recurrent_state, recurrent_rows,
):  # fmt: skip
    """Save the state in the middle of a prefill; vLLM has only a Triton kernel for it."""
    history = self.state_len or conv_state.shape[-1]
    pairs = zip(
        checkpoint.state_indices.tolist(), checkpoint.checkpoint_offsets.tolist(), strict=False
    )
    for row, (block, offset) in enumerate(pairs):
        if block and offset:
            end = int(cu_seqlens[row]) + offset
            conv_state[block, :, :history] = raw_qkv[end - history : end].T
            recurrent_state[block] = recurrent_checkpoint[recurrent_rows[row]]


@kernel
def selective_state_update_cpu(
    states, x, dt, A, B, C, D, z, dt_bias, softplus, sources, targets, null_block, out, *unused
):
    dt = dt if dt_bias is None else dt + dt_bias
    dt = F.softplus(dt) if softplus else dt
    targets = sources if targets is None else targets
    pairs = zip(sources.flatten().tolist(), targets.flatten().tolist(), strict=False)
    for row, (source, target) in enumerate(pairs):
        if source != null_block:
            state = states[source].clone()
            gate = None if z is None else z[row]
            out[row] = _ssm_step(state, x[row], dt[row], A, B[row], C[row], D, gate)
            states[target] = state
