"""N-gram speculation, which vLLM has only in Triton.

A draft is accepted if it is the token that the model samples in its place.
"""

from itertools import pairwise

import torch
from vllm.v1.outputs import DraftTokenIds

from torch_cpu_platform.polling import PollingRunner


def continuation(history: torch.Tensor, shortest: int, longest: int) -> torch.Tensor:
    """What followed the first earlier occurrence of the longest ending that has one."""
    for size in range(min(longest, len(history) - 1), shortest - 1, -1):
        starts = (history[:-1].unfold(0, size, 1) == history[-size:]).all(dim=1).nonzero()
        if len(starts):
            return history[int(starts[0]) + size :]
    return history[:0]


class DraftingRunner(PollingRunner):
    def _history(self, request_id):
        state = self.req_states.req_id_to_index[request_id]
        return self.req_states.all_token_ids[state, : self.req_states.total_len[state]]

    def _drafts(self, request_id):
        config = self.vllm_config.speculative_config
        history = self._history(request_id)
        following = continuation(history, config.prompt_lookup_min, config.prompt_lookup_max)
        return following[: config.num_speculative_tokens].tolist()

    def take_draft_token_ids(self):
        request_ids = list(self.req_states.req_id_to_index)
        return DraftTokenIds(request_ids, [self._drafts(each) for each in request_ids])

    def update_requests(self, scheduler_output):
        # An async scheduler counts the drafts of the step before as if none was rejected.
        cached, states = scheduler_output.scheduled_cached_reqs, self.req_states
        cached.num_computed_tokens = [
            int(states.num_computed_tokens[states.req_id_to_index[each]]) for each in cached.req_ids
        ]
        super().update_requests(scheduler_output)

    def prepare_inputs(self, scheduler_output, batch_req_state):
        batch = super().prepare_inputs(scheduler_output, batch_req_state)
        logits = []
        for request_id, end in zip(batch.req_ids, batch.query_start_loc[1:].tolist(), strict=True):
            # Only their number is read, since an async scheduler sends placeholders.
            count = len(scheduler_output.scheduled_spec_decode_tokens.get(request_id, ()))
            if count:
                tokens = [int(self._history(request_id)[-1]), *self._drafts(request_id)]
                padded = (tokens + [0] * count)[: count + 1]
                batch.input_ids[end - count - 1 : end] = torch.tensor(padded)
            logits.append(torch.arange(end - count - 1, end))
        counts = torch.tensor([len(each) for each in logits])
        batch.logits_indices = torch.cat(logits)
        batch.cu_num_logits[1:] = counts.cumsum(dim=0)
        batch.expanded_idx_mapping = batch.idx_mapping.repeat_interleave(counts)
        batch.expanded_local_pos = torch.cat([each - each[0] for each in logits]).int()
        return batch

    def sample(self, hidden_states, input_batch, grammar_output):
        assert grammar_output is None, "drafts with structured outputs are not covered"
        output, num_sampled, num_rejected = super().sample(hidden_states, input_batch, None)
        sampled = output.sampled_token_ids.flatten()
        inputs = input_batch.input_ids[input_batch.logits_indices]
        spans = list(pairwise(input_batch.cu_num_logits.tolist()))
        for row, (start, end) in enumerate(spans):
            accepted = (sampled[start : end - 1] == inputs[start + 1 : end]).cumprod(dim=0).sum()
            num_sampled[row] += accepted
            num_rejected[row] -= accepted
        output.sampled_token_ids = torch.nn.utils.rnn.pad_sequence(
            [sampled[start:end] for start, end in spans], batch_first=True
        )
        return output, num_sampled, num_rejected
