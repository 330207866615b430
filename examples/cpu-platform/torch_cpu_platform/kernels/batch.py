"""Turn the requests' state into a step's inputs, and record what it sampled."""

import torch

from .registry import kernel


def _spans(idx_mapping, query_start_loc):
    """Yield (batch row, request state row, first token, end token)."""
    bounds = query_start_loc.tolist()
    for row, state in enumerate(idx_mapping.tolist()):
        yield row, state, bounds[row], bounds[row + 1]


@kernel
def gather_block_table_cpu(table, out, idx_mapping, num_blocks, num_rows):
    for row, state in enumerate(idx_mapping.tolist()):
        count = int(num_blocks[state])
        out[row, :count] = table[state, :count]


@kernel
def compute_slot_mapping_cpu(
    table, slots, idx_mapping, query_start_loc, positions, block_size, enabled, pad
):
    slots.fill_(pad)
    if not enabled:
        return
    for _, state, start, end in _spans(idx_mapping, query_start_loc):
        position = positions[start:end]
        block = table[state, position // block_size].long()
        slots[start:end] = block * block_size + position % block_size


@kernel
def prepare_prefill_inputs_cpu(
    input_ids, next_tokens, idx_mapping, query_start_loc, all_ids, prefill_len, computed
):
    for _, state, start, end in _spans(idx_mapping, query_start_loc):
        done = int(computed[state])
        if done < prefill_len[state]:
            input_ids[start:end] = all_ids[state, done : done + end - start]


@kernel
def prepare_pos_seq_lens_cpu(idx_mapping, query_start_loc, computed, pos, seq_lens):
    seq_lens.zero_()
    for row, state, start, end in _spans(idx_mapping, query_start_loc):
        done = int(computed[state])
        seq_lens[row] = done + end - start
        pos[start:end] = torch.arange(done, done + end - start)


@kernel
def combine_sampled_and_draft_tokens_cpu(
    input_ids, idx_mapping, last_sampled, query_start_loc, seq_lens, prefill_len,
    draft_tokens, cu_num_logits, num_logits, num_new_sampled,
):  # fmt: skip
    assert num_logits == len(idx_mapping), "drafts are put in by the runner"
    for row, state, _, end in _spans(idx_mapping, query_start_loc):
        if seq_lens[row] > prefill_len[state]:
            input_ids[end - 1] = last_sampled[state].item()
    return query_start_loc[1 : len(idx_mapping) + 1].long() - 1


@kernel
def post_update_cpu(
    idx_mapping, computed, last_sampled, bin_counts, sampled, num_sampled,
    num_rejected, query_start_loc, all_ids, total_len,
):  # fmt: skip
    for row, state in enumerate(idx_mapping.tolist()):
        if state < 0:
            continue
        for token in sampled[row, : int(num_sampled[row])].tolist():
            all_ids[state, int(total_len[state])] = token
            total_len[state] += 1
            last_sampled[state] = token
            if bin_counts is not None:
                bin_counts[state, token] += 1
        if query_start_loc is not None:
            computed[state] += query_start_loc[row + 1] - query_start_loc[row]
        computed[state] -= num_rejected[row]


@kernel
def get_prompt_logprobs_token_ids_cpu(num_tokens, query_start_loc, idx_mapping, computed, all_ids):
    """The token that follows each of the step's tokens."""
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for _, state, start, end in _spans(idx_mapping, query_start_loc):
        known = all_ids[state, int(computed[state]) + 1 :][: end - start]
        following[start : start + len(known)] = known
    return following
