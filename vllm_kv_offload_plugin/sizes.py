"""Byte counts as people write and read them."""

import re
from fractions import Fraction

_PREFIXES = "kmgtp"
_SIZE = re.compile(
    r"(?P<number>\d{1,20}(?:\.\d{1,20})?(?:e\+?\d{1,2})?)\s*"
    rf"(?P<unit>(?P<prefix>[{_PREFIXES}])(?P<suffix>ib?|b|)|b)?",
    re.IGNORECASE | re.ASCII,
)
_LARGEST = 1 << 62


def parse_size(value: object, *, unit_below: int = 0) -> int:
    """Read bytes from `1000`, `1e9`, `"1.5 TB"`, `"64GiB"`, `"64Gi"` or `"64G"`.

    As in vLLM's flags, `64G` is binary and `64g` is decimal. A number under `unit_below` needs a
    unit, since it was probably not meant in bytes.
    """
    match = _SIZE.fullmatch(str(value).strip())
    size = int(Fraction(match["number"]) * _scale(match["prefix"], match["suffix"])) if match else 0
    if not (match and 0 < size <= _LARGEST):
        raise ValueError(
            f'{value!r:.40} is not a size. Give a positive number and a unit, as in "64GiB"'
        )
    if size < unit_below and not match["unit"]:
        number = match["number"]
        raise ValueError(
            f"{number} has no unit, so it would be {size} bytes. Add the unit that you mean, as in "
            f"{number}GiB, {number}MiB or {number}B"
        )
    return size


def _scale(prefix: str | None, suffix: str) -> int:
    if prefix is None:
        return 1
    is_binary = suffix.lower().startswith("i") if suffix else prefix.isupper()
    return int((1024 if is_binary else 1000) ** (_PREFIXES.index(prefix.lower()) + 1))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.4g} {unit}"
        size /= 1024
    return f"{size:.4g} TiB"
