"""Measures copies and tiers. Each imports what it needs, so that copies need only torch."""

from contextlib import closing
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import UsageError
from ..sizes import format_size

if TYPE_CHECKING:
    from .targets import Target


class Pages(NamedTuple):
    layers: int
    page_bytes: int
    """Of one block in one layer."""


TYPICAL_MODELS = {
    "Llama-3.1-8B": [Pages(32, 64 << 10)],
    "Llama-3.2-1B": [Pages(16, 32 << 10)],
    "DeepSeek-V3": [Pages(61, 18 << 10)],
    "gpt-oss-20b": [Pages(12, 32 << 10), Pages(12, 32 << 10)],
}
"""With 16-token blocks in bfloat16. The last two are an MLA model and a hybrid."""


def measure_copies(
    groups: list[Pages], size: int, rounds: int, device: str | None
) -> list[dict[str, Any]]:
    import torch

    from ..handlers.benchmark import CopyBench

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        with closing(CopyBench(groups, size, torch.empty(0, device=device).device)) as bench:
            results = list(bench.compare(rounds))
    except (RuntimeError, AssertionError, OSError, ImportError) as error:
        raise UsageError(
            f"Copies of {format_size(size)} on {device} failed: "
            f"{str(error).partition(chr(10))[0]}. Check --device, or lower --size."
        ) from None
    rows = []
    for what, unit, ours, limit in results:
        ratios = [rate / best for rate, best in zip(ours, limit, strict=True)]
        rows.append(
            {
                "through": type(bench.handler).__name__,
                "what": what,
                "unit": unit,
                "rate": median(ours),
                "limit": median(limit),
                "ratio": median(ratios),
                "ratio_range": [min(ratios), max(ratios)],
            }
        )
    return rows


def measure_tier(
    target: "Target", pages: Pages, block_tokens: int, size: int, rounds: int
) -> list[dict[str, Any]]:
    from ..worker.benchmark import TierBench

    with (
        target.reporting_errors(),
        target.for_trial() as trial,
        closing(
            TierBench(trial.tier, pages.layers * pages.page_bytes, size, block_tokens)
        ) as bench,
    ):
        writes, reads = zip(*((bench.write(), bench.read()) for _ in range(rounds)), strict=True)
    return [
        {"through": target.name, "what": what, "unit": "GB/s", "rate": median(rates)}
        for what, rates in (("write", writes), ("read", reads))
    ]
