"""Arguments, tables and progress, the same in every subcommand."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..sizes import parse_size

Columns = Mapping[str, tuple[str, Callable[[Any], str]]]
"""For each field of a row, its title and how to show it."""

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_MOST = 10**9


def zero_or_more(text: str, least: int = 0) -> int:
    if not (re.fullmatch(r"\s*\d{1,10}\s*", text) and least <= int(text) <= _MOST):
        raise ValueError(f"{text!r:.40} is not a whole number from {least} to {_MOST:,}")
    return int(text)


def positive(text: str) -> int:
    return zero_or_more(text, least=1)


def size(text: str) -> int:
    """`500` is far more often meant as gigabytes than as bytes."""
    return parse_size(text, unit_below=1 << 20)


def token_size(text: str) -> int:
    return parse_size(text, unit_below=1 << 10)


def age(text: str) -> float:
    """In seconds."""
    match = re.fullmatch(rf"(\d{{1,12}}(?:\.\d+)?) ?([{''.join(_UNIT_S)}])", text.strip().lower())
    if not match or "M" in text:  # It may stand for months.
        raise ValueError(
            f"{text!r} is not an age. Give a number and s, m (minutes), h, d or w, as in 7d"
        )
    return float(match[1]) * _UNIT_S[match[2]]


def typed(parse: Callable[[str], Any], *, is_list: bool = False) -> Callable[[str], Any]:
    """An argument's type that shows the parser's own message."""

    def checked(text: str) -> Any:
        try:
            return [parse(item) for item in text.split(",")] if is_list else parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def note(text: str) -> None:
    print(text, file=sys.stderr)


def show(options: argparse.Namespace, columns: Columns, rows: Sequence[Mapping[str, Any]]) -> None:
    print(json.dumps(rows, indent=2) if options.json else table(columns, rows) or "No records.")


def table(columns: Columns, rows: Sequence[Mapping[str, Any]]) -> str:
    """Text is set to the left, and numbers to the right. Columns that no row has are left out."""
    padded = []
    for name, (title, as_text) in columns.items():
        if values := [row[name] for row in rows if row.get(name) is not None]:
            cells = [title, *("" if row.get(name) is None else as_text(row[name]) for row in rows)]
            align = str.ljust if isinstance(values[0], str) else str.rjust
            padded.append([align(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def progress(items: Any = None, **options: Any) -> Any:
    """On standard error, once the work has taken a while."""
    from tqdm import tqdm

    interval = 1 if sys.stderr.isatty() else 10
    return tqdm(items, delay=2, leave=False, mininterval=interval, **options)
