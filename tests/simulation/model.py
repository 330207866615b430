"""The stand-in model. It writes a value for each token, and checks every page that it reads.

A value stands for all the tokens up to there, and is salted with the group, the rank's shard
and the version of the weights. So no page can pass for another.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import torch
from vllm.v1 import kv_cache_interface as specs

from .vllm_setup import checkpoints_in_table, layer_names

GARBAGE = -1
_MASK = (1 << 40) - 1


class WrongPage(AssertionError):
    pass


class Script:
    """A request's prompt, and all that the model would go on to say."""

    def __init__(self, prompt, output_tokens, identity=0, flavour=0):
        """Requests that differ in `identity`, as by LoRA or salt, have different KV."""
        self.prompt_length = len(prompt)
        self.output_tokens = output_tokens
        self.identity = identity
        self.tokens, self.values = list(prompt), []
        value = identity
        for position in range(len(prompt) + output_tokens + 24):
            if position >= len(prompt):
                self.tokens.append(3 + (value + flavour) % 997)
            value = (value * 1_000_003 + self.tokens[position]) % _MASK
            self.values.append(value)

    def under(self, adapter_version):
        """The same tokens, with the KV that this version of its adapter computes."""
        if not adapter_version:
            return self
        changed = copy.copy(self)
        changed.values = [(value + adapter_version) % _MASK for value in self.values]
        return changed


@dataclass
class Work:
    """One step's device work. Accesses are (block, offset, value), by group."""

    version: int
    handed_out: list[int]
    state_reads: dict = field(default_factory=lambda: defaultdict(list))
    writes: dict = field(default_factory=lambda: defaultdict(list))
    reads: dict = field(default_factory=lambda: defaultdict(list))
    sampled: dict[str, list[int]] = field(default_factory=dict)
    unused: list[int] = field(default_factory=list)


@dataclass
class _Running:
    script: Script
    tables: list[list[int]]
    computed: int
    prefill_length: int
    state_column: dict[int, int] = field(default_factory=dict)


class Model:
    """Turns each scheduler output into work, keeping block tables as a model runner does."""

    def __init__(self, scenario, rng, hash_block, hit_alignment):
        self.s, self.rng = scenario, rng
        self.hash_block, self.hit_alignment = hash_block, hit_alignment
        self.running = {}
        self.rejected_drafts = 0

    def plan(self, output, scripts, handed_out, weights, adapters):
        for new in output.scheduled_new_reqs:
            self.running[new.req_id] = _Running(
                scripts[new.req_id].under(adapters.run(new.lora_request)),
                [list(table) for table in new.block_ids],
                new.num_computed_tokens,
                len(new.prefill_token_ids),
            )
        cached = output.scheduled_cached_reqs
        for request_id, added in zip(cached.req_ids, cached.new_block_ids, strict=True):
            for table, blocks in zip(self.running[request_id].tables, added or (), strict=False):
                table += blocks
        work = Work(weights, handed_out)
        for index, saved in (getattr(output, "mamba_prefill_checkpoints", None) or {}).items():
            for request_id, (offset, block) in saved.items():
                request = self.running[request_id]
                value = request.script.values[request.computed + offset - 1]
                work.writes[index].append((block, 0, value))
        for request_id, count in output.num_scheduled_tokens.items():
            drafts = output.scheduled_spec_decode_tokens.get(request_id, ())
            work.sampled[request_id] = self._run(self.running[request_id], count, drafts, work)
        return work

    def _run(self, request, count, drafts, work):
        start, end = request.computed, request.computed + count
        padded = start < request.prefill_length
        accepted = 0 if padded or not drafts else self.rng.randint(0, len(drafts))
        final = end - len(drafts) + accepted
        self.rejected_drafts += end - final
        for index, group in enumerate(self.s.groups):
            if group.kind == "mamba":
                self._mamba(request, index, start, end, final, bool(drafts), work)
            elif group.kind == "ring":
                work.writes[index].append((request.tables[index][0], 0, GARBAGE))
            else:
                self._attention(request, index, start, end, final, work)
        request.computed = final
        if final < request.prefill_length:
            return []
        return request.script.tokens[final - accepted : final + 1]

    def _attention(self, request, index, start, end, final, work):
        group, table = self.s.groups[index], request.tables[index]
        size, values = group.block, request.script.values[group.draft :]
        work.writes[index] += [
            (table[p // size], p % size, values[p] if p < final else GARBAGE)
            for p in range(start, end)
        ]
        first = 0
        if group.kind == "window":
            first = max(start - group.span + 1, 0)
        elif group.kind == "drafter":  # It drafts only from the end of what is known.
            first = max(final - group.span + 1, 0) if final >= request.prefill_length else final
        elif group.kind == "chunked":
            first = start - start % group.span
        work.reads[index] += [(table[p // size], p % size, values[p]) for p in range(first, final)]

    def _mamba(self, request, index, start, end, final, has_drafts, work):
        """As vLLM's kernels do: the running state moves to the step's last block."""
        size, table = self.s.groups[index].block, request.tables[index]
        values, writes = request.script.values, work.writes[index]
        if not self.s.prefix_caching:
            size = 1 << 30
        if start:
            column = request.state_column.get(index, (start - 1) // size)
            work.state_reads[index].append((table[column], 0, values[start - 1]))
        column = (end - 1) // size
        if not has_drafts:
            self._checkpoint(request, table, size, start, end, writes)
            writes.append((table[column], 0, values[end - 1]))
        else:
            for n, position in enumerate(range(start, end)):
                writes.append((table[column + n], 0, values[position] if position < final else -1))
            boundary = final // size * size
            if boundary > start:
                writes.append((table[boundary // size - 1], 0, values[boundary - 1]))
            if boundary != final or boundary // size - 1 != column:
                column += final - start - 1
        request.state_column[index] = column

    def _checkpoint(self, request, table, size, start, end, writes):
        """Some kernels also save the state at the prompt's last boundary, in passing."""
        if not checkpoints_in_table(self.s) or start + 1 >= request.prefill_length:
            return
        position = specs.get_reusable_prefix_length(end, self.s.lookahead, self.hit_alignment)
        if specs.is_mamba_prefill_checkpoint_valid(start, end, position, self.hash_block, size, 1):
            block = table[(end - 1) // size - 1]
            if block:
                writes.append((block, 0, request.script.values[position - 1]))


class Device:
    """One rank's KV cache. As in vLLM, all groups overlay the same memory."""

    def __init__(self, s, stage, shard):
        self.shard = shard
        self.mapped = True
        words = max(group.words for group in s.groups)
        if s.blocks_outermost:
            self.memory = np.zeros((s.device_blocks, 2, words), np.int64).transpose(1, 0, 2)
        else:
            self.memory = np.zeros((2, s.device_blocks, words), np.int64)
        self.views, self.kv_caches = [], {}
        for index, group in enumerate(s.groups):
            pages = self.memory[: group.layers[stage], :, : group.words]
            shape = (*pages.shape[:2], group.words // group.width, group.width)
            self.views.append(pages.reshape(shape))
            whole = torch.from_numpy(self.memory)
            for layer, name in enumerate(layer_names(index, group, stage)):
                self.kv_caches[name] = whole[layer, :, : group.words]

    def overwrite(self, blocks=slice(None), value=GARBAGE):
        self.memory[:, blocks] = value

    def prepare(self, output, work):
        self.overwrite(work.handed_out)
        self.overwrite(output.new_block_ids_to_zero or [], 0)
        for source, target in output.kv_cache_block_copies or ():
            self.memory[:, target] = self.memory[:, source]

    def _columns(self, work, index, accesses):
        if isinstance(accesses[index], list):  # Converted once, for all ranks.
            accesses[index] = np.array(accesses[index], np.int64).reshape(-1, 3).T
        blocks, offsets, values = accesses[index]
        salt = (work.version << 48) + (self.shard << 44) + (index << 40)
        return blocks, offsets, (values + salt)[:, None]

    def write(self, work):
        for index in work.writes:
            blocks, offsets, values = self._columns(work, index, work.writes)
            self.views[index][:, blocks, offsets] = values

    def check(self, work, accesses):
        for index in accesses:
            blocks, offsets, values = self._columns(work, index, accesses)
            wrong = self.views[index][:, blocks, offsets] != values
            if wrong.any():
                bad = sorted(set(blocks[wrong.any(axis=(0, 2))].tolist()))
                raise WrongPage(f"group {index} read wrong bytes from blocks {bad}")
