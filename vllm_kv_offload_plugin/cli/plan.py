"""`kv-offload plan`: replays a trace through the cache code that the engine runs."""

import argparse
import json
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from ..cache.host_cache import HostCache
from ..cache.replay import Replay
from ..config import ConfigError, Settings
from ..connector.budget import plan_pools
from ..sizes import format_size, parse_size
from ..spec import find_policy
from .console import Columns, positive, progress, table, typed
from .device import Device
from .engine_replay import replay_hits
from .errors import UsageError
from .model_shape import KV_DTYPES, ModelShape, one_group, shape_of
from .optimum import Optimum
from .trace import Trace, read_trace

_DEFAULT_SHARES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
_MOST_FRAMES = 50_000_000
EXAMPLES = """
  kv-offload plan trace.jsonl --blocks 1709,3418 --block-tokens 512
  kv-offload plan trace.jsonl.gz --model ./llama --ram 64GiB,256GiB --disk 2TiB --plot plan.png
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("trace", type=Path, help="JSON lines, plain or gzipped, such as record_trace writes")
    sizes = parser.add_mutually_exclusive_group().add_argument
    sizes("--blocks", type=typed(positive, is_list=True), help="sizes in the trace's blocks")
    sizes("--ram", type=typed(parse_size, is_list=True), help="sizes in bytes; needs --model")
    add("--block-tokens", type=typed(positive), help="default: as recorded, or else 512")
    add("--model", help="a folder, a config.json or a Hugging Face name")
    add("--kv-dtype", choices=KV_DTYPES, help="default: the model's own")
    add("--disk", type=typed(parse_size), help="add a disk tier of this size; needs --model")
    add("--device-blocks", type=typed(positive), default=0, help="the size of vLLM's own cache")
    add("--queue", type=typed(positive), default=0, help="how many requests wait; default: none")
    add("--no-spill", action="store_true", help='as with the setting "spill": false')
    add("--policy", default="hazard", help="hazard (default), lru, arc, or one of your own")
    add("--policy-module", help="the module that defines --policy")
    add("--plot", type=Path, nargs="?", const=Path("plan.png"), help="draw the curves to a file")


class _Result(NamedTuple):
    hits: list[int]
    written_blocks: int


class _Engine(NamedTuple):
    device_blocks: int = 0
    waiting: int = 0
    spills: bool = False


class _Planner:
    """Sizes are in blocks of the trace. A hybrid's block counts its full-attention bytes."""

    def __init__(self, trace: Trace, shape: ModelShape, progress: Any) -> None:
        self._trace, self._shape, self._progress = trace, shape, progress
        plan = plan_pools(1 << 62, [shape.block_bytes], shape.layout)
        self._block_frames = plan.block_frames
        self._frame_bytes = (
            plan.frame_bytes[0] if len(shape.block_bytes) > 1 else shape.block_bytes[0]
        )

    def replay(self, size: int, policy: Any, engine: _Engine) -> _Result:
        frames = min(size // self._frame_bytes, self._frames_for_all())
        if frames > _MOST_FRAMES:
            raise UsageError(f"{format_size(size)} is too large to replay. Give a smaller size.")
        history = Settings.model_fields["max_tracker_size"].default
        cache = HostCache(
            self._shape.layout, self._block_frames, frames, policy, history_chunks=history
        )
        device = Device(engine.device_blocks)
        replay, hits = Replay(cache, device.size * engine.spills), []
        for hit in replay_hits(self._trace, replay, device, engine.waiting):
            hits.append(hit)
            self._progress.update()
        written = replay.ram.stored_frames * self._frame_bytes
        return _Result(hits, round(written / _block_bytes(self._shape)))

    def _frames_for_all(self) -> int:
        layout = self._shape.layout
        groups = zip(layout.groups, self._block_frames, strict=True)
        chunk_frames = sum(n * layout.chunk_tokens // group.block_tokens for group, n in groups)
        return self._trace.unique_blocks * chunk_frames


def _block_bytes(shape: ModelShape) -> int:
    """What one of the trace's blocks takes: of the full-attention layers, if there are any."""
    layout = shape.layout
    sizes = {
        group: size * layout.chunk_tokens // group.block_tokens
        for group, size in zip(layout.groups, shape.block_bytes, strict=True)
    }
    return sum(size for group, size in sizes.items() if not group.is_sparse) or sum(sizes.values())


def run(options: argparse.Namespace) -> None:
    if not options.model and (options.ram or options.disk or options.kv_dtype):
        raise UsageError("--ram, --disk and --kv-dtype need --model, for the bytes of a token.")
    if options.plot and not find_spec("matplotlib"):
        raise UsageError("--plot needs matplotlib. Run: pip install matplotlib")
    if options.plot and not options.plot.parent.is_dir():
        raise UsageError(f"--plot: there is no folder {options.plot.parent}.")
    try:
        policy, lru = find_policy(options.policy, options.policy_module), find_policy("lru", None)
    except ConfigError as error:
        raise UsageError(f"--policy: {error}") from None
    trace = read_trace(options.trace, options.block_tokens)
    shape = one_group(trace.block_tokens)
    if options.model:
        shape = shape_of(options.model, trace.block_tokens, options.kv_dtype)
    rows = _rows(options, trace, shape, policy, lru)
    print(json.dumps(rows, indent=2) if options.json else _table(options, trace, shape, rows))
    if options.plot:
        from .plot import draw

        draw(rows, options.plot, options.trace.name, options.policy)


def _rows(
    options: argparse.Namespace, trace: Trace, shape: ModelShape, policy: Any, lru: Any
) -> list[dict[str, Any]]:
    block_bytes, total = _block_bytes(shape), trace.prompt_blocks
    defaults = sorted({max(round(share * trace.unique_blocks), 1) for share in _DEFAULT_SHARES})
    sizes = options.ram or [blocks * block_bytes for blocks in options.blocks or defaults]
    replays = len(sizes) * len({policy, lru}) + bool(options.disk)
    engine, rows = _Engine(options.device_blocks, options.queue, not options.no_spill), []
    with progress(total=replays * len(trace.requests), unit=" requests") as bar:
        planner, optimum = _Planner(trace, shape, bar), Optimum(trace)
        on_disk = planner.replay(options.disk, lru, _Engine()).hits if options.disk else None
        for size in sizes:
            results = {p: planner.replay(size, p, engine) for p in {policy, lru}}
            row = {
                "blocks": size // block_bytes,
                "hit_ratio": sum(results[policy].hits) / total,
                "written_blocks": results[policy].written_blocks,
                "lru_hit_ratio": sum(results[lru].hits) / total,
                "lru_written_blocks": results[lru].written_blocks,
            }
            if not all(group.is_sparse for group in shape.layout.groups):
                row["optimum_hit_ratio"] = (
                    optimum.hits(size // block_bytes + engine.device_blocks) / total
                )
            if options.model:
                row["bytes"] = size
            if on_disk:
                row["hit_ratio_with_disk"] = sum(map(max, results[policy].hits, on_disk)) / total
            rows.append(row)
    return rows


def _table(
    options: argparse.Namespace, trace: Trace, shape: ModelShape, rows: list[dict[str, Any]]
) -> str:
    columns: Columns = {
        "bytes": ("RAM", format_size),
        "blocks": ("Blocks", "{:,}".format),
        "hit_ratio": (f"Hits, {options.policy}", "{:.1%}".format),
        "hit_ratio_with_disk": ("with disk", "{:.1%}".format),
        "lru_hit_ratio": ("LRU", "{:.1%}".format),
        "optimum_hit_ratio": ("Optimum", "{:.1%}".format),
        "written_blocks": ("Blocks written", "{:,}".format),
        "lru_written_blocks": ("by LRU", "{:,}".format),
    }
    summary = (
        f"{len(trace.requests):,} requests, with {trace.unique_blocks:,} different blocks of "
        f"{trace.block_tokens} tokens."
    )
    if options.model:
        groups = zip(shape.layout.groups, shape.block_bytes, strict=True)
        point = sum(
            size * len(g.needed_blocks((1 << 20) - g.block_tokens))
            for g, size in groups
            if g.is_sparse
        )
        summary += f" A token takes {format_size(shape.token_bytes)}"
        summary += f", and a resume point up to {format_size(point)}." if point else "."
    return f"{summary}\n\n{table(columns, rows)}"
