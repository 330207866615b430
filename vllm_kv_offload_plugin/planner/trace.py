"""Reads a trace: one JSON object for each request."""

import gzip
import io
import json
import math
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from ..cache.groups import Kind
from ..cache.sizes import KVSizes
from ..errors import UsageError

DEFAULT_BLOCK_TOKENS = 512
TIME_UNITS = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
# A unit that is a thousand times off takes an hour's trace beyond one of these.
_SHORTEST_S, _LONGEST_S = 60, 30 * 86_400
_FEWEST_TO_JUDGE = 100
_LONGEST_LINE = 64 << 20
_MOST_IDS = 1 << 20
_LARGEST_BLOCK_BYTES = 1 << 40
_RANGES = {"timestamp": (0, 1e19), "input_length": (0, 1e8), "block_tokens": (1, 1e7)}
_BYTE_ORDER_MARKS = {b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}


class Request(NamedTuple):
    seconds: float
    tokens: int
    blocks: "array[int]"
    """The full ones. Each number stands for the whole prefix up to there."""


@dataclass(frozen=True)
class Trace:
    requests: list[Request]
    block_tokens: int
    unique_blocks: int
    sizes: KVSizes | None = None
    """If an engine has recorded them."""
    cut_line: int | None = None
    """The last one, if it was still being written."""

    @property
    def seconds(self) -> float:
        return self.requests[-1].seconds - self.requests[0].seconds

    def describe(self) -> str:
        seconds, count = self.seconds, len(self.requests)
        rate = f", or {count / seconds:,.3g} a second" if seconds else ""
        return (
            f"{count:,} requests in {_duration(seconds)}{rate}, with {self.unique_blocks:,} "
            f"different blocks of {self.block_tokens} tokens."
        )

    def doubts(self) -> Iterator[str]:
        if self.cut_line:
            yield f"The last line, {self.cut_line}, is cut off, as while recording. It is left out."
        if doubt := self._doubt_about_time():
            yield doubt

    def _doubt_about_time(self) -> str | None:
        is_brief = self.seconds < _SHORTEST_S and len(self.requests) >= _FEWEST_TO_JUDGE
        if self.sizes or not (is_brief or self.seconds > _LONGEST_S):
            return None
        likely = "seconds, add --time-unit s" if is_brief else "a finer unit, add --time-unit"
        return (
            f"As read, the trace's {len(self.requests):,} requests take {_duration(self.seconds)}. "
            f"If its timestamps are in {likely}. The unit changes the result."
        )

    @property
    def prompt_tokens(self) -> int:
        return sum(request.tokens for request in self.requests)

    @cached_property
    def conversation_blocks(self) -> float | None:
        """The mean size of a later turn, if most of the trace is such turns, as with agents."""
        turns, seen = [], bytearray(self.unique_blocks)
        for _, _, blocks in self.requests:
            if blocks and seen[blocks[len(blocks) // 2]]:
                turns.append(len(blocks))
            for block in blocks:
                seen[block] = True
        return mean(turns) if 2 * len(turns) > len(self.requests) else None


def _duration(seconds: float) -> str:
    if not _SHORTEST_S <= seconds < 1e13:
        return f"{seconds:.3g} s"
    return str(timedelta(seconds=round(seconds)))


def read_trace(path: Path, block_tokens: int | None, time_unit: str = "ms") -> Trace:
    """`block_tokens` defaults to what the rows say, if an engine recorded them."""
    requests, sizes, cut_line = [], None, None
    prefixes: dict[tuple[int, int | str], int] = {}
    for number, line in _lines(path):
        try:
            if line.startswith("["):
                raise ValueError("expected one JSON object on each line, with no array around them")
            if not isinstance(row := json.loads(line), dict):
                raise ValueError("expected one JSON object on each line")
            recorded = int(_number(row, "block_tokens")) if "block_tokens" in row else None
            block_tokens = block_tokens or recorded or DEFAULT_BLOCK_TOKENS
            if recorded not in (None, block_tokens):
                raise ValueError(f"it has blocks of {recorded} tokens, not {block_tokens}")
            requests.append(_request(row, block_tokens, TIME_UNITS[time_unit], prefixes))
            if "kv_groups" in row:  # The latest start's count.
                sizes = _sizes(row["kv_groups"])
        except json.JSONDecodeError as error:
            lacks_end = error.pos == len(line) or not line.endswith("}")
            if requests and line.startswith("{") and not line.endswith("\n") and lacks_end:
                cut_line = number
                break
            raise UsageError(
                f"{path}, line {number}: not JSON ({error.msg} at column {error.pos + 1}). "
                "Each line must be one JSON object."
            ) from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path}, line {number}: {error}.") from None
    if not prefixes or block_tokens is None:
        raise UsageError(f"{path} has no request with a full block, so there is nothing to cache.")
    requests.sort(key=lambda request: request.seconds)
    return Trace(requests, block_tokens, len(prefixes), sizes, cut_line)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    number = 0
    try:
        with path.open("rb") as raw:
            stream: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
            encoding = _BYTE_ORDER_MARKS.get(stream.peek(2)[:2], "utf-8")
            # Bytes of another encoding can only be in fields that are not read.
            text = io.TextIOWrapper(stream, encoding, errors="replace")
            while line := text.readline(_LONGEST_LINE):
                number += 1
                if len(line) == _LONGEST_LINE:
                    raise UsageError(f"{path}, line {number}: longer than the limit of 64 MiB.")
                # Files that were joined have a byte-order mark at each seam.
                if line := line.lstrip("\ufeff \t\n"):
                    yield number, line
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UsageError(
            f"{path} is damaged after line {number}: {error}. Copy it again."
        ) from None
    except OSError as error:
        raise UsageError(f"{path} can't be read: {error.strerror}.") from None


def _number(row: dict[str, Any], name: str) -> float:
    if name not in row:
        raise ValueError(f"{name} is missing. A row needs timestamp, input_length and hash_ids")
    try:
        value = math.nan if isinstance(row[name], bool) else float(row[name])
    except (TypeError, ValueError, OverflowError):
        value = math.nan
    least, most = _RANGES[name]
    if not least <= value <= most:
        raise ValueError(
            f"{name} must be a number from {least} to {most:.0e}, and not {str(row[name])[:40]!r}"
        )
    return value


def _sizes(groups: Any) -> KVSizes:
    sizes = KVSizes.from_json(groups)
    if max(sizes.block_bytes) > _LARGEST_BLOCK_BYTES:
        raise ValueError("kv_groups has a block of more than 1 TiB")
    if any(g.kind is Kind.CHUNKED_LOCAL and not g.span_tokens for g in sizes.layout.groups):
        raise ValueError("kv_groups has local attention over no tokens")
    return sizes


def _is_id(value: Any) -> bool:
    return type(value) in (int, str) or (isinstance(value, float) and value.is_integer())


def _request(
    row: dict[str, Any],
    block_tokens: int,
    per_second: float,
    prefixes: dict[tuple[int, int | str], int],
) -> Request:
    seconds, tokens = _number(row, "timestamp") / per_second, int(_number(row, "input_length"))
    ids = row.get("hash_ids")
    if isinstance(ids, list) and len(ids) > _MOST_IDS:
        raise ValueError(f"it has {len(ids):,} hash_ids, and the limit is {_MOST_IDS:,}")
    if not isinstance(ids, list) or not all(map(_is_id, ids)):
        raise ValueError("hash_ids must be a list of whole numbers or strings")
    full = tokens // block_tokens
    # Some traces count a little of the prompt, such as its template, in no block.
    if not full - 1 <= len(ids) <= -(-tokens // block_tokens):
        raise ValueError(
            f"{len(ids)} hash_ids don't fit {tokens} tokens in blocks of {block_tokens}. "
            "Give the trace's block size with --block-tokens"
        )
    blocks, prefix = array("q"), -1
    for block in ids[:full]:
        prefix = prefixes.setdefault((prefix, block), len(prefixes))
        blocks.append(prefix)
    return Request(seconds, tokens, blocks)
