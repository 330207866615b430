"""`kv-offload bench`. The copy rows import nothing beyond torch, numpy and Triton."""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import closing
from statistics import median
from typing import Any, NamedTuple

from ..errors import UsageError
from ..planner.estimated_shape import KV_DTYPES, estimate
from ..planner.models import load_config
from ..sizes import format_size
from .console import Columns, positive, size, table, typed

EXAMPLES = """
  kv-offload bench
  kv-offload bench --model ./llama --tp 2 --tier /mnt/kv --tier valkey://cache:6379
"""


class PageShape(NamedTuple):
    layers: int
    page_bytes: int
    """Of one block in one layer."""


SHAPES = {
    "Llama-3.1-8B": [PageShape(32, 64 << 10)],
    "Llama-3.2-1B": [PageShape(16, 32 << 10)],
    "DeepSeek-V3": [PageShape(61, 18 << 10)],
    "gpt-oss-20b": [PageShape(12, 32 << 10), PageShape(12, 32 << 10)],
}
"""With 16-token blocks in bfloat16. The last two are an MLA model and a hybrid."""

_COLUMNS: Columns = {
    "shape": ("Shape", str),
    "through": ("Through", str),
    "what": ("What", str),
    "rate": ("Rate", "{:.2f}".format),
    "limit": ("Limit", "{:.2f}".format),
    "unit": ("", str),
    "ratio": ("Of the limit", "{:.0%}".format),
    "ratio_range": ("Spread", lambda spread: "{:.0%}-{:.0%}".format(*spread)),
}
Shapes = dict[str, list[PageShape]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", help="a folder, a config.json or a Hugging Face name; default: four shapes")
    add("--block-tokens", type=typed(positive), default=16, help="with --model; default: 16")
    add("--kv-dtype", choices=KV_DTYPES, help="with --model; default: the model's own")
    add(
        "--tp", type=typed(positive), default=1, help="with --model: measure one of this many ranks"
    )
    add("--device", help="default: cuda if there is a GPU, or else cpu")
    add("--size", type=typed(size), default=256 << 20, help="moved at once; default: 256MiB")
    add("--rounds", type=typed(positive), default=5, help="default: 5")
    add(
        "--tier",
        action="append",
        default=[],
        help="a folder, URL or config; on a full server, up to --size of its records get evicted",
    )
    add("--no-copies", action="store_true", help="measure only the tiers, without torch")


def run(options: argparse.Namespace) -> None:
    if options.no_copies and not options.tier:
        raise UsageError("--no-copies leaves nothing to measure. Add a --tier.")
    if not options.model and (options.kv_dtype or options.tp > 1 or options.block_tokens != 16):
        raise UsageError("--block-tokens, --kv-dtype and --tp need --model.")
    shapes = SHAPES
    if options.model:
        groups = page_shapes(options.model, options.block_tokens, options.kv_dtype, options.tp)
        shapes = {options.model: groups}
        pages = ", and ".join(f"{g.layers} layers of {format_size(g.page_bytes)}" for g in groups)
        print(f"A block is {pages}, as estimated from config.json.", file=sys.stderr)
    tiers = []
    if options.tier:
        from .targets import tiers_of

        tiers = [target for text in options.tier for target in tiers_of(text)]
    if read_only := next((target.name for target in tiers if not target.may_write), None):
        raise UsageError(f"Tier {read_only} is read-only, but the benchmark writes. Leave it out.")
    rows = [] if options.no_copies else list(_copy_rows(options, shapes))
    for target in tiers:
        rows += _tier_rows(options, *next(iter(shapes.items())), target)
    print(json.dumps(rows, indent=2) if options.json else table(_COLUMNS, rows))


def page_shapes(model: str, block_tokens: int, kv_dtype: str | None, tp: int) -> list[PageShape]:
    """Of each group, on one of `tp` ranks. An estimate will do here, and needs no vLLM."""
    sizes, layers = estimate(load_config(model), block_tokens, kv_dtype, tp)
    return [PageShape(n, total // n) for n, total in zip(layers, sizes.block_bytes, strict=True)]


def _announce(shape: str, through: object) -> None:
    print(f"Measuring {shape} through {through}...", file=sys.stderr)


def _copy_rows(options: argparse.Namespace, shapes: Shapes) -> Iterator[dict[str, Any]]:
    import torch

    from ..handlers.benchmark import CopyBench

    name = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    for shape, groups in shapes.items():
        _announce(shape, name)
        try:
            device = torch.empty(0, device=name).device
            with closing(CopyBench(groups, options.size, device)) as bench:
                results = list(bench.compare(options.rounds))
        except (RuntimeError, AssertionError, OSError, ImportError) as error:
            raise UsageError(
                f"Copies of {format_size(options.size)} on {name} failed: "
                f"{str(error).partition(chr(10))[0]}. Check --device, or lower --size."
            ) from None
        for what, unit, ours, limit in results:
            ratios = [rate / best for rate, best in zip(ours, limit, strict=True)]
            yield {
                "shape": shape,
                "through": type(bench.handler).__name__,
                "what": what,
                "unit": unit,
                "rate": median(ours),
                "limit": median(limit),
                "ratio": median(ratios),
                "ratio_range": [min(ratios), max(ratios)],
            }


def _tier_rows(
    options: argparse.Namespace, shape: str, groups: list[PageShape], target: Any
) -> Iterator[dict[str, Any]]:
    from ..storage.benchmark import TierBench

    _announce(shape, target.name)
    block_bytes = groups[0].layers * groups[0].page_bytes
    rates: dict[str, list[float]] = {"write": [], "read": []}
    with (
        target.reporting_errors(),
        target.for_trial() as trial,
        closing(TierBench(trial.tier, block_bytes, options.size, options.block_tokens)) as bench,
    ):
        for _ in range(options.rounds):
            rates["write"].append(bench.write())
            rates["read"].append(bench.read())
    for what, samples in rates.items():
        row = {"shape": shape, "through": target.name, "what": what}
        yield row | {"unit": "GB/s", "rate": median(samples)}
