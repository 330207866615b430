"""`kv-offload plan`: replays a trace through the code that the engine runs."""

import argparse
import json
import sys
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..cache.sizes import KVSizes
from ..config import ConfigError
from ..errors import UsageError
from ..planner.ask_vllm import Vllm
from ..planner.models import load_config
from ..planner.optimum import Optimum
from ..planner.recommend import recommend
from ..planner.replay import Replay
from ..planner.trace import TIME_UNITS, Trace, read_trace
from ..sizes import format_size
from ..spec import find_policy
from . import console
from .console import Columns, positive, progress, table, typed, zero_or_more

_DEFAULT_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
# vLLM's default for a server on an H100.
DEFAULT_STEP_TOKENS = 8192
_BY_HAND = (
    "Or give --token-bytes, and for a hybrid --resume-point-bytes: an engine logs both at its "
    "start. Or give the sizes in --blocks."
)
EXAMPLES = """
  kv-offload plan trace.jsonl --blocks 1709,3418 --block-tokens 512
  kv-offload plan trace.jsonl.gz --model ./llama --ram 64GiB,256GiB --disk 2TiB --plot plan.png
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", type=Path, help="JSON lines, plain or gzipped, such as record_trace writes")
    sizes = parser.add_mutually_exclusive_group().add_argument
    sizes("--blocks", type=typed(positive, is_list=True), help="sizes in the trace's blocks")
    sizes("--ram", type=typed(console.size, is_list=True), help="values of cpu_bytes_to_use")
    add("--block-tokens", type=typed(positive), help="default: as recorded, or else 512")
    add("--time-unit", choices=TIME_UNITS, default="ms", help="of the timestamps; default: ms")
    kv = parser.add_mutually_exclusive_group().add_argument
    kv("--model", help="a folder, a config.json or a Hugging Face name; default: as recorded")
    kv(
        "--token-bytes",
        type=typed(console.token_size),
        help="in place of --model: as an engine logs it",
    )
    add(
        "--resume-point-bytes",
        type=typed(console.token_size),
        help="with --token-bytes, for a hybrid",
    )
    add("--kv-cache-dtype", "--kv-dtype", dest="kv_dtype", help="with --model: as for vLLM")
    add("--tensor-parallel-size", "--tp", dest="tp", type=typed(positive), help="with --model")
    add("--disk", type=typed(console.size), help="add a disk tier of this size")
    add("--disk-rate", type=typed(console.size), help="what it reads, and writes, in a second")
    add("--device-blocks", type=typed(zero_or_more), default=0, help="the size of vLLM's own cache")
    add(
        "--queue", type=typed(zero_or_more), default=0, help="how many requests wait; default: none"
    )
    add(
        "--max-num-batched-tokens",
        type=typed(positive),
        default=DEFAULT_STEP_TOKENS,
        help=f"with --device-blocks: as for vLLM; default: {DEFAULT_STEP_TOKENS}",
    )
    add("--prefill-rate", type=typed(positive), help="tokens a second, to give the hours saved")
    add("--no-spill", action="store_true", help='as with the setting "spill": false')
    add("--policy", default="hazard", help="hazard (default), lru, arc, or one of your own")
    add("--policy-module", help="the module that defines --policy")
    add("--plot", type=Path, nargs="?", const=Path("plan.png"), help="draw the curves to a file")


def _block_bytes(sizes: KVSizes) -> int:
    """What one of the trace's blocks takes: of the full-attention layers, if there are any."""
    layout = sizes.layout
    found = {
        group: size * layout.chunk_tokens // group.block_tokens
        for group, size in zip(layout.groups, sizes.block_bytes, strict=True)
    }
    return sum(size for group, size in found.items() if not group.is_sparse) or sum(found.values())


def run(options: argparse.Namespace) -> None:
    if not options.model and (options.kv_dtype or options.tp):
        raise UsageError("--kv-cache-dtype and --tensor-parallel-size need --model.")
    if options.resume_point_bytes and not options.token_bytes:
        raise UsageError("--resume-point-bytes needs --token-bytes.")
    if options.disk_rate and not options.disk:
        raise UsageError("--disk-rate needs --disk.")
    if options.plot and not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib. Run: pip install matplotlib")
    if options.plot and not options.plot.parent.is_dir():
        raise UsageError(f"--plot: there is no folder {options.plot.parent}.")
    try:
        find_policy(options.policy, options.policy_module)
    except ConfigError as error:
        raise UsageError(f"--policy: {error}") from None
    trace = read_trace(options.trace, options.block_tokens, options.time_unit)
    sizes = _find_sizes(options, trace)
    for doubt in filter(None, [*trace.doubts(), _doubt_about_chunks(sizes, trace)]):
        print(f"Warning: {doubt}", file=sys.stderr)
    in_blocks = (sizes or KVSizes.by_hand(1, 0, 1)).in_chunks_of(trace.block_tokens)
    step_tokens = options.max_num_batched_tokens
    replay = Replay(
        trace, in_blocks, options.device_blocks, options.queue, step_tokens, options.disk_rate
    )
    rows = _rows(options, replay, trace, in_blocks, has_bytes=sizes is not None)
    if options.json:
        print(json.dumps(rows, indent=2))
    else:
        print(_table(options, trace, sizes, rows), end="\n\n")
        alone = replay.device_hits() * trace.block_tokens / trace.prompt_tokens
        print(*recommend(rows, alone, trace, options.disk, options.prefill_rate), sep="\n")
        if not options.device_blocks:
            print("This leaves out vLLM's own cache. Give its size as --device-blocks.")
    if options.plot:
        from .plot import draw

        draw(rows, options.plot, options.trace.name, options.policy)


def _find_sizes(options: argparse.Namespace, trace: Trace) -> KVSizes | None:
    if options.token_bytes:
        point_bytes = options.resume_point_bytes or 0
        return KVSizes.by_hand(options.token_bytes, point_bytes, trace.block_tokens)
    if options.model:
        given = {"kv_cache_dtype": options.kv_dtype, "tensor_parallel_size": options.tp}
        try:
            with closing(Vllm()) as vllm:
                return vllm.sizes_of(load_config(options.model), given)
        except UsageError as error:
            raise UsageError(f"{error} {_BY_HAND}") from None
    if not trace.sizes and (options.ram or options.disk):
        raise UsageError(f"--ram and --disk need --model, for the bytes of a token. {_BY_HAND}")
    return trace.sizes


def _doubt_about_chunks(sizes: KVSizes | None, trace: Trace) -> str | None:
    if sizes is None or sizes.layout.chunk_tokens <= trace.block_tokens:
        return None
    return (
        f"This model hits in chunks of {sizes.layout.chunk_tokens} tokens, and the trace's blocks "
        "are smaller. An engine will hit less than this shows."
    )


def _rows(
    options: argparse.Namespace, replay: Replay, trace: Trace, sizes: KVSizes, has_bytes: bool
) -> list[dict[str, Any]]:
    block_bytes, total = _block_bytes(sizes), trace.prompt_tokens / trace.block_tokens
    defaults = sorted({max(round(share * trace.unique_blocks), 1) for share in _DEFAULT_SHARES})
    pools = options.ram or [blocks * block_bytes for blocks in options.blocks or defaults]
    lru = {
        "eviction_policy": "lru",
        "cache_policy_module_path": None,
        "spill": not options.no_spill,
    }
    own = lru | {
        "eviction_policy": options.policy,
        "cache_policy_module_path": options.policy_module,
    }
    replays = len(pools) * (1 + (own != lru) + bool(options.disk))
    rows, optimum = [], Optimum(trace)
    with progress(total=replays * len(trace.requests), unit=" requests") as bar:
        for size in pools:
            result = replay.run(size, own, 0, bar.update)
            with_lru = result if own == lru else replay.run(size, lru, 0, bar.update)
            row = {
                "blocks": size // block_bytes,
                "hit_ratio": result.hit_blocks / total,
                "written_blocks": round(result.written_bytes / block_bytes),
                "lru_hit_ratio": with_lru.hit_blocks / total,
                "lru_written_blocks": round(with_lru.written_bytes / block_bytes),
            }
            if not all(group.is_sparse for group in sizes.layout.groups):
                row["optimum_hit_ratio"] = (
                    optimum.hits(size // block_bytes + options.device_blocks) / total
                )
            if conversation := trace.conversation_blocks:
                blocks = size // block_bytes + options.device_blocks
                row["conversations"] = int(
                    blocks / (conversation + sizes.point_bytes / block_bytes)
                )
            if has_bytes:
                row["bytes"] = size
            if options.disk:
                with_disk = replay.run(size, own, options.disk, bar.update)
                row["hit_ratio_with_disk"] = with_disk.hit_blocks / total
            rows.append(row)
    return rows


def _table(
    options: argparse.Namespace, trace: Trace, sizes: KVSizes | None, rows: list[dict[str, Any]]
) -> str:
    columns: Columns = {
        "bytes": ("RAM", format_size),
        "blocks": ("Blocks", "{:,}".format),
        "hit_ratio": (f"Hits, {options.policy}", "{:.1%}".format),
        "hit_ratio_with_disk": ("with disk", "{:.1%}".format),
        "lru_hit_ratio": ("LRU", "{:.1%}".format),
        "optimum_hit_ratio": ("Optimum", "{:.1%}".format),
        "conversations": ("Agents that fit", "{:,}".format),
        "written_blocks": ("Blocks written", "{:,}".format),
        "lru_written_blocks": ("by LRU", "{:,}".format),
    }
    summary = " ".join([trace.describe(), *([sizes.describe()] if sizes else [])])
    return f"{summary}\n\n{table(columns, rows)}"
