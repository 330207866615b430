"""What a model's KV takes in RAM: as an engine logs it, and as the planner needs it."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from ..sizes import format_size
from .groups import Kind, KVGroup, KVLayout

_LONG_PROMPT = 1 << 20
_MOST_GROUPS = 1024
_MOST_TOKENS = 1 << 24


@dataclass(frozen=True)
class KVSizes:
    layout: KVLayout
    block_bytes: tuple[int, ...]
    """Of each group, over all ranks."""
    state_padding: int = 0
    """How much of a resume point is vLLM's padding of its Mamba states, if known."""

    @classmethod
    def by_hand(cls, token_bytes: int, point_bytes: int, chunk_tokens: int) -> Self:
        groups = [KVGroup(0, Kind.FULL, chunk_tokens), KVGroup(1, Kind.MAMBA, chunk_tokens)]
        sizes = (token_bytes * chunk_tokens, point_bytes)[: 2 if point_bytes else 1]
        return cls(KVLayout(tuple(groups[: len(sizes)]), chunk_tokens), sizes)

    @classmethod
    def from_json(cls, rows: Any) -> Self:
        """Raises ValueError unless they are as `as_json` gives them."""
        try:
            groups = tuple(
                KVGroup(index, Kind[row["kind"]], row["block_tokens"], row["span_tokens"])
                for index, row in enumerate(rows[:_MOST_GROUPS])
            )
            sizes = tuple(row["block_bytes"] for row in rows)
            tokens = [n for group in groups for n in (group.block_tokens, group.span_tokens + 1)]
            is_whole = all(type(number) is int and number > 0 for number in (*sizes, *tokens))
        except (KeyError, TypeError):
            is_whole = False
        if not (is_whole and 0 < len(sizes) <= _MOST_GROUPS and max(tokens) <= _MOST_TOKENS):
            raise ValueError("kv_groups is not as an engine records it")
        return cls(KVLayout(groups, math.lcm(*(group.block_tokens for group in groups))), sizes)

    def as_json(self) -> list[dict[str, Any]]:
        return [
            {
                "kind": group.kind.name,
                "block_tokens": group.block_tokens,
                "span_tokens": group.span_tokens or 0,  # vLLM 0.34 gives None, as in stored keys.
                "block_bytes": size,
            }
            for group, size in self._groups()
        ]

    def _groups(self) -> list[tuple[KVGroup, int]]:
        return list(zip(self.layout.groups, self.block_bytes, strict=True))

    @property
    def token_bytes(self) -> int:
        """Of the full-attention layers, which grow with the prompt."""
        dense = [size / group.block_tokens for group, size in self._groups() if not group.is_sparse]
        return round(sum(dense))

    @property
    def point_bytes(self) -> int:
        """The most that the windows and states of one resume point take."""
        return sum(
            size * len(group.needed_blocks((_LONG_PROMPT - 1) * group.block_tokens))
            for group, size in self._groups()
            if group.is_sparse
        )

    def describe(self) -> str:
        text = f"A token takes {format_size(self.token_bytes)}"
        if point := self.point_bytes:
            text += f", and a resume point up to {format_size(point)}"
        if self.state_padding:
            text += f" in RAM, or {format_size(point - self.state_padding)} without vLLM's padding"
        return f"{text}."

    def in_chunks_of(self, tokens: int) -> "KVSizes":
        """The same bytes for each token and state, in as few groups as can be."""
        sizes: Counter[tuple[Kind, int, int]] = Counter()
        for group, size in self._groups():
            is_window = group.is_sparse and group.kind is not Kind.MAMBA
            block = math.gcd(tokens, group.block_tokens) if is_window else tokens
            own = size if group.kind is Kind.MAMBA else -(-size * block // group.block_tokens)
            sizes[group.kind, block, group.span_tokens] += own
        groups = tuple(KVGroup(index, *fields) for index, fields in enumerate(sizes))
        return KVSizes(KVLayout(groups, tokens), tuple(sizes.values()))
