"""Byte counts as people write and read them."""

import math
import re
from fractions import Fraction

_PREFIXES = "kmgtp"
_SIZE = re.compile(
    rf"(?P<number>\d+(?:\.\d+)?(?:e\+?\d{{1,2}})?)\s*(?:(?P<prefix>[{_PREFIXES}])(?P<unit>ib?|b)|b)?"
)


def parse_size(value: object) -> int:
    """Read bytes from `1000`, `1e9`, `"64GiB"`, `"64Gi"` or `"1.5 TB"`."""
    size = None
    if isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value):
        size = int(value)
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip().lower())):
        scale = 1
        if match["prefix"]:
            scale = (1000 if match["unit"] == "b" else 1024) ** (
                _PREFIXES.index(match["prefix"]) + 1
            )
        size = int(Fraction(match["number"]) * scale)
    if size is None or size <= 0:
        raise ValueError(
            f'{value!r} is not a size. Give a positive number of bytes, or a unit, as in "64GiB"'
        )
    return size


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
