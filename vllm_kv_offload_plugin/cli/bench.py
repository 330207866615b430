"""`kv-offload bench`. Without --model and --tier, it needs only torch, numpy and Triton."""

import argparse
from contextlib import closing
from typing import Any

from ..admin.bench import TYPICAL_MODELS, Pages, measure_copies, measure_tier
from ..errors import UsageError
from ..planner.ask_vllm import Vllm
from ..planner.models import load_config
from ..sizes import format_size
from .console import Columns, note, positive, show, size, token_size, typed

EXAMPLES = """
  kv-offload bench
  kv-offload bench --model ./llama --tp 2 --tier /mnt/kv --tier valkey://cache:6379
  kv-offload bench --token-bytes 128KiB --layers 32
"""
_BLOCK_TOKENS = 16
_BY_HAND = "Or give --token-bytes, as an engine logs it, and --layers."
_COLUMNS: Columns = {
    "shape": ("Model", str),
    "through": ("Through", str),
    "what": ("What", str),
    "rate": ("Rate", "{:.2f}".format),
    "limit": ("Limit", "{:.2f}".format),
    "unit": ("", str),
    "ratio": ("Of the limit", "{:.0%}".format),
    "ratio_range": ("Spread", lambda spread: "{:.0%}-{:.0%}".format(*spread)),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    kv = parser.add_mutually_exclusive_group().add_argument
    kv("--model", help="a folder, a config.json or a Hugging Face name; default: four models")
    kv("--token-bytes", type=typed(token_size), help="in place of --model: as an engine logs it")
    add("--layers", type=typed(positive), help="with --token-bytes: how many layers have KV")
    add("--block-tokens", type=typed(positive), help="vLLM's --block-size; default: as vLLM's")
    add("--kv-cache-dtype", "--kv-dtype", dest="kv_dtype", help="with --model: as for vLLM")
    add("--tensor-parallel-size", "--tp", dest="tp", type=typed(positive), help="measure one rank")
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
    tiers = []
    if options.tier:
        from ..admin.targets import tiers_of

        tiers = [target for text in options.tier for target in tiers_of(text)]
    if read_only := next((target.name for target in tiers if not target.may_write), None):
        raise UsageError(f"Tier {read_only} is read-only, but the benchmark writes. Leave it out.")
    models, block_tokens = _models(options)
    rows: list[dict[str, Any]] = []
    for name, groups in {} if options.no_copies else models.items():
        note(f"Measuring copies of {name}...")
        copies = measure_copies(groups, options.size, options.rounds, options.device)
        rows += [{"shape": name} | row for row in copies]
    for target in tiers:
        name, groups = next(iter(models.items()))
        note(f"Measuring {name} through {target.name}...")
        rates = measure_tier(target, groups[0], block_tokens, options.size, options.rounds)
        rows += [{"shape": name} | row for row in rates]
    show(options, _COLUMNS, rows)


def _models(options: argparse.Namespace) -> tuple[dict[str, list[Pages]], int]:
    """Their pages on one rank, and the tokens in a block."""
    if bool(options.layers) != bool(options.token_bytes):
        raise UsageError("--token-bytes and --layers need each other.")
    if options.kv_dtype and not options.model:
        raise UsageError("--kv-cache-dtype needs --model.")
    if options.token_bytes:
        tokens = options.block_tokens or _BLOCK_TOKENS
        page_bytes = -(-options.token_bytes * tokens // (options.layers * (options.tp or 1)))
        groups = [Pages(options.layers, page_bytes)]
    elif options.model:
        given = {"kv_cache_dtype": options.kv_dtype, "tensor_parallel_size": options.tp}
        given["block_size"] = options.block_tokens
        try:
            with closing(Vllm()) as vllm:
                pages, tokens = vllm.pages_of(load_config(options.model), given)
        except UsageError as error:
            raise UsageError(f"{error} {_BY_HAND}") from None
        groups = [Pages(*each) for each in pages]
    elif options.tp or options.block_tokens:
        raise UsageError("--block-tokens and --tp need --model or --token-bytes.")
    else:
        return TYPICAL_MODELS, _BLOCK_TOKENS
    text = ", and ".join(f"{g.layers} layers of {format_size(g.page_bytes)}" for g in groups)
    note(f"A block is {text}.")
    return {options.model or "by hand": groups}, tokens
