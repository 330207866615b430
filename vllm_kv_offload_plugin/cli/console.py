"""Arguments, tables and progress, the same in every subcommand."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..sizes import parse_size

Columns = Mapping[str, tuple[str, Callable[[Any], str]]]
"""For each field of a row, its title and how to show it."""


def positive(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise ValueError(f"{text!r} is not a positive whole number")
    return int(text)


def zero_or_more(text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def size(text: str) -> int:
    """`500` is far more often meant as gigabytes than as bytes."""
    return parse_size(text, unit_below=1 << 20)


def token_size(text: str) -> int:
    return parse_size(text, unit_below=1 << 10)


def typed(parse: Callable[[str], Any], *, is_list: bool = False) -> Callable[[str], Any]:
    """An argument's type that shows the parser's own message."""

    def checked(text: str) -> Any:
        try:
            return [parse(item) for item in text.split(",")] if is_list else parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def table(columns: Columns, rows: Sequence[Mapping[str, Any]]) -> str:
    """Text is set to the left, and numbers to the right. Columns that no row has are left out."""
    padded = []
    for name, (title, show) in columns.items():
        if values := [row[name] for row in rows if row.get(name) is not None]:
            cells = [title, *("" if row.get(name) is None else show(row[name]) for row in rows)]
            align = str.ljust if isinstance(values[0], str) else str.rjust
            padded.append([align(cell, max(map(len, cells))) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*padded, strict=True))


def progress(items: Any = None, **options: Any) -> Any:
    """On standard error, once the work has taken a while."""
    from tqdm import tqdm

    interval = 1 if sys.stderr.isatty() else 10
    return tqdm(items, delay=2, leave=False, mininterval=interval, **options)
