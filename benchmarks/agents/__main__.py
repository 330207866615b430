"""Turns an hour and the wait for a first token, beside vLLM at its best. Time is modelled."""

import argparse
import json
import multiprocessing
import tempfile
import time
from functools import partial
from importlib import import_module
from itertools import islice, product
from pathlib import Path
from typing import Any, NamedTuple

from ..engines import use_cpu_platform
from . import gpu, traffic
from .loop import Loop, Setup


class Contender(NamedTuple):
    connector: str | None
    settings: dict[str, Any] = {}  # noqa: RUF012
    scheduling: dict[str, Any] = {}  # noqa: RUF012


_OURS, _EAGER, _LAZY = "KVOffloadConnector", "OffloadingConnector", "SimpleCPUOffloadConnector"
_WINDOW = {"cache_aware_admission_window": 64, "cache_aware_admission_threshold": 0.0}
_PLAIN = {
    "none": Contender(None),
    "lru": Contender(_EAGER),
    "arc": Contender(_EAGER, {"eviction_policy": "arc"}),
    "second-sight": Contender(_EAGER, {"store_threshold": 2}),
    "lazy": Contender(_LAZY, {"lazy_offload": True}),
    "ours": Contender(_OURS),
}
CONTENDERS = _PLAIN | {
    f"{name}-window": c._replace(scheduling=_WINDOW) for name, c in _PLAIN.items()
}
_HEADER = (
    f"{'model':<9}{'RAM':>6}{'agents':>7}{'turns/h':>9}{'hit %':>7}{'wait: p50':>11}{'p99':>8}"
    f"{'max':>8}{'busy %':>8}{'CPU s':>7}  connector"
)
_ROW = (
    "{model:<9}{ram:>5g}M{agents:>7}{turns_an_hour:>9.0f}{hit_percent:>7.1f}{median_wait_s:>11.2f}"
    "{p99_wait_s:>8.1f}{longest_wait_s:>8.1f}{busy_percent:>8.0f}{cpu_s:>7.0f}  {name}"
)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.agents", description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="conversations, or with --open a trace; or generated")
    add("--engine", choices=["real", "scheduler"], default="real", help="the second is quicker")
    add("--agents", nargs="+", type=int, default=[24])
    add("--open", type=float, metavar="SHARE", help="no agents: requests for this share of the GPU")
    add("--count", type=int, help="default: 96 conversations, or with --open 2,000 requests")
    add("--skip", type=int, default=0, help="leave out the first so many")
    add("--shuffle", type=int, metavar="SEED", help="take the conversations in another order")
    add("--no-repeats", action="store_true", help="give each prompt text of its own")
    add("--ram", nargs="+", type=float, default=[1], help="in millions of tokens")
    add("--models", nargs="+", choices=["full", "gpt-oss", "qwen3.5"], default=["full"])
    add("--disk", type=float, metavar="GB/S", help="give our connector a disk of this rate")
    add("--copies", type=float, default=gpu.COPY_GB_S, metavar="GB/S", help="inf makes them free")
    add(
        "--only",
        nargs="*",
        choices=CONTENDERS,
        default=[n for n in CONTENDERS if n != "ours-window"],
    )
    add(
        "--ours",
        nargs="+",
        type=json.loads,
        default=[],
        metavar="JSON",
        help="more settings to try",
    )
    add("--jobs", type=int, default=1)
    add("--json", type=Path, help="write the rows to this file")
    add("--plot", type=Path, help="draw them against the number of agents")
    options = parser.parse_args()
    if options.engine == "real" and options.models != ["full"]:
        parser.error("a hybrid's page sizes need --engine scheduler")
    if options.plot and (options.open or len(options.models) * len(options.ram) > 1):
        parser.error("--plot needs agents, one model and one size of RAM")
    if options.file and not options.file.is_file():
        parser.error(f"there is no file {options.file}")
    return options


def _traffic(options: argparse.Namespace, agents: int) -> traffic.Traffic:
    file, skip = options.file, options.skip
    if options.open:
        requests = traffic.read_requests(file) if file else traffic.generate_requests()
        chosen = list(islice(requests, skip, skip + (options.count or 2000)))
        result = traffic.open_loop(chosen, options.open)
    else:
        talks = traffic.read_conversations(file) if file else traffic.generate_conversations()
        first = list(islice(talks, skip, skip + (options.count or 96)))
        result = traffic.closed_loop(first, agents, options.shuffle)
    return traffic.without_repeats(result) if options.no_repeats else result


def _engine(options: argparse.Namespace) -> Any:
    """Each makes vLLM choose another platform, so only one may be imported."""
    return import_module(f".{options.engine}_engine", __package__)


def _measure(options: argparse.Namespace, folder: Path, case: tuple[Any, ...]) -> dict[str, Any]:
    model, ram, agents, (name, contender) = case
    tokens_a_gb, has_disk = 1e9 / gpu.TOKEN_BYTES, options.disk and contender.connector == _OURS
    disk_rate = options.disk * tokens_a_gb if has_disk else None
    setup = Setup(model, *contender, int(ram * 1e6), options.copies * tokens_a_gb, disk_rate)
    with _engine(options).start(setup, folder) as engine:
        result = Loop(engine, _traffic(options, agents)).run()
    row = {"model": model, "ram": ram, "agents": agents, "name": name}
    is_vllm = contender.connector != _OURS
    return row | result._asdict() | {"is_vllm": is_vllm, "cpu_s": time.process_time()}


def _print_ratios(rows: list[dict[str, Any]]) -> None:
    """Of one load."""
    peers = [row for row in rows if row["is_vllm"]]
    if best := max(peers, key=lambda row: row["turns_an_hour"], default=None):
        for row in rows:
            if not row["is_vllm"]:
                ratio = row["turns_an_hour"] / best["turns_an_hour"]
                print(f"  {row['name']}: {ratio:.2f}x the turns of vLLM's best, {best['name']}")


def main() -> None:
    options = _arguments()
    use_cpu_platform()
    contenders = {name: CONTENDERS[name] for name in options.only}
    contenders |= {f"ours {json.dumps(more)}": Contender(_OURS, more) for more in options.ours}
    agents = [0] if options.open else options.agents
    cases = product(options.models, options.ram, agents, contenders.items())
    rows: list[dict[str, Any]] = []
    with tempfile.TemporaryDirectory() as folder:
        _engine(options).prepare(options.models, Path(folder))
        print(f"\n{options.file or 'Generated traffic'}, in modelled time\n{_HEADER}", flush=True)
        with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
            for row in pool.imap(partial(_measure, options, Path(folder)), cases):
                rows.append(row)
                print(_ROW.format_map(row), flush=True)
                if len(rows) % len(contenders) == 0:
                    _print_ratios(rows[-len(contenders) :])
    if options.json:
        options.json.write_text(json.dumps(rows, indent=1))
    if options.plot:
        from .plot import draw

        draw(rows, options.plot)


if __name__ == "__main__":
    main()
