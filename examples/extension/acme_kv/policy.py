"""Evicts whatever has been a candidate for longest."""

from collections.abc import Sequence

from vllm_kv_offload_plugin import Policy, Run


class OldestFirst(Policy):
    def __init__(self, capacity_chunks: int, chunk_tokens: int) -> None:
        super().__init__(capacity_chunks, chunk_tokens)
        self._candidates: dict[Run, None] = {}

    def add_candidate(self, run: Run) -> None:
        self._candidates.setdefault(run)

    def remove_candidate(self, run: Run) -> None:
        self._candidates.pop(run, None)

    def victim(self, accounts: Sequence[int], newcomer: Run | None, now: float) -> Run | None:
        return next((run for run in self._candidates if run.account in accounts), None)
