"""Each tier beside the limit of its disk or server, and what a busy tier costs the engine."""

import argparse
import base64
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from copy import copy
from functools import partial
from itertools import cycle, pairwise, takewhile
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, quantiles

import psutil

from tests.servers import s3_server, valkey_server
from vllm_kv_offload_plugin.storage import create_tiers
from vllm_kv_offload_plugin.worker.benchmark import TierBench

from .gil import seconds_held
from .limits import MIB, PARALLEL, VllmFs, fio, plain_objects, valkey_benchmark
from .report import compare, print_ratios, take_turns

_CHUNK_BYTES = (16 << 10, 64 << 10, 2 * MIB)
_DISK_BYTES, _SERVER_BYTES = 512 * MIB, 256 * MIB
_VALKEY_BYTES = 1024 * MIB
_TIERS = ("fs", "valkey", "s3")
_PARTS = ("disk", "valkey", "s3", "encrypted", "gil", "mixed", "fill", "steps")


def written(settings: dict[str, object], chunk_bytes: int, size: int) -> TierBench:
    bench = TierBench(*create_tiers([settings]), chunk_bytes, size)
    bench.write()
    return bench


def named(chunk_bytes: int) -> str:
    return f"chunks of {chunk_bytes >> 10} KiB"


def compare_disk(folder: Path, chunk_bytes: int) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        settings = {"type": "fs", "root_dir": scratch, "max_bytes": 2 * _DISK_BYTES}
        ours = written(settings, chunk_bytes, _DISK_BYTES)
        # vLLM's takes long over small chunks, so it gets 2,048 at most.
        theirs = VllmFs(Path(scratch, "vllm"), ours.pool[: 2048 * chunk_bytes].data, chunk_bytes)
        for way in ("write", "read"):
            contenders = {
                "fio": partial(fio, Path(scratch, "fio"), way, _DISK_BYTES),
                "fs": getattr(ours, way),
                "vLLM's fs, one request": partial(getattr(theirs, way), 1),
                f"vLLM's fs, {PARALLEL} requests": partial(getattr(theirs, way), PARALLEL),
            }
            compare(f"Disk, {way}, {named(chunk_bytes)}", "GB/s", contenders, rounds=7)
        ours.close()


@contextmanager
def prompts_in(settings: dict, total: int = _SERVER_BYTES) -> Iterator[dict[str, TierBench]]:
    with ExitStack() as stack:
        yield {
            named(size): stack.enter_context(closing(written(settings, size, total)))
            for size in _CHUNK_BYTES
        }


def compare_reads(settings: dict, limit: dict[str, Callable[[], float]]) -> None:
    with prompts_in(settings) as prompts:
        contenders = limit | {name: prompt.read for name, prompt in prompts.items()}
        compare(f"{settings['type']} on loopback, read", "GB/s", contenders, rounds=7)


def compare_encrypted(settings: dict) -> None:
    os.environ["BENCHMARK_KEY"] = base64.b64encode(os.urandom(32)).decode()
    kinds = {"plain": settings, "encrypted": settings | {"encryption_key_env": "BENCHMARK_KEY"}}
    with ExitStack() as stack:
        contenders = {
            name: stack.enter_context(closing(written(tier, 64 << 10, _SERVER_BYTES))).read
            for name, tier in kinds.items()
        }
        compare(f"{settings['type']}, read", "GB/s", contenders, rounds=7)


def compare_gil(settings: dict) -> None:
    def held(prompt: TierBench, way: str) -> float:
        if way == "write":
            prompt.delete()
        return 1000 * seconds_held(getattr(prompt, way)) / (len(prompt.pool) / 1e9)

    with prompts_in(settings) as prompts:
        for way in ("read", "write"):
            contenders = {name: partial(held, prompt, way) for name, prompt in prompts.items()}
            compare(f"{settings['type']}, {way}, the GIL held for each GB", "ms", contenders, 3)


@contextmanager
def repeating(*actions: Callable[[], object]) -> Iterator[None]:
    done = threading.Event()

    def repeat() -> None:
        for action in takewhile(lambda _: not done.is_set(), cycle(actions)):
            action()

    with ThreadPoolExecutor(1) as threads:
        running = threads.submit(repeat)
        try:
            yield
        finally:
            done.set()
    running.result()


def compare_mixed(settings: dict) -> None:
    with closing(written(settings, 64 << 10, _SERVER_BYTES)) as other:
        hit = copy(other)  # A second prompt of the same worker, with the same threads.
        hit.write()

        def beside_writes() -> float:
            with repeating(other.write):
                time.sleep(0.1)
                return hit.read()

        contenders = {"alone": hit.read, "while the worker writes": beside_writes}
        compare(f"{settings['type']}, a hit's reads", "GB/s", contenders, rounds=7)
        hit.delete()


def compare_fill(folder: Path) -> None:
    def share(chunk_bytes: int) -> float:
        bound = ("--maxmemory", _VALKEY_BYTES, "--maxmemory-policy", "allkeys-lru")
        with valkey_server(folder, *bound) as (port, _):
            prompt = written(valkey_at(port), chunk_bytes, _VALKEY_BYTES * 5 // 4)
            (tier,) = create_tiers([valkey_at(port)])
            with closing(prompt), closing(tier):
                sizes = tier.exact_sizes(list(tier.scan()))
        # What is left of a pack beyond whole chunks is its head. An index is less than a chunk.
        return 100 * sum(size - size % chunk_bytes for size in sizes) / _VALKEY_BYTES

    contenders = {named(size): partial(share, size) for size in _CHUNK_BYTES}
    compare("KV as a share of a full Valkey's maxmemory", "%", contenders, rounds=1)


def valkey_at(port: int) -> dict[str, object]:
    return {"type": "valkey", "url": f"valkey://127.0.0.1:{port}"}


_filled: list[TierBench] = []


def _fill(settings: dict) -> None:
    _filled.append(written(settings, 2 * MIB, 64 * MIB))


def _read_and_write() -> None:
    _filled[0].read()
    _filled[0].write()


def compare_steps(folder: Path, tiers: dict[str, dict]) -> None:
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    from torch_cpu_platform.tiny_models import write_models
    from vllm import LLM, SamplingParams

    write_models(folder)
    options = {
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "kv_cache_memory_bytes": 16 * MIB,
    }
    llm = LLM(str(folder / "full"), dtype="float32", block_size=32, max_model_len=512, **options)
    sampling = SamplingParams(temperature=0, max_tokens=150, ignore_eos=True, detokenize=False)

    own_core, *other_cores = sorted(os.sched_getaffinity(0))

    def steps_ms(*actions: Callable[[], object]) -> list[float]:
        llm.enqueue([{"prompt_token_ids": [5] * 8}] * 4, sampling, use_tqdm=False)
        with repeating(*actions):
            confine(own_core, other_cores or [own_core])
            ends = []
            while llm.llm_engine.has_unfinished_requests():
                llm.llm_engine.step()
                ends.append(1000 * time.perf_counter())
        return [end - start for start, end in pairwise(ends)]

    steps_ms()
    contenders = {"no tier": steps_ms}
    with ExitStack() as stack:
        for name, settings in tiers.items():
            prompt = stack.enter_context(closing(written(settings, 2 * MIB, 64 * MIB)))
            contenders[f"{name}, saturated"] = partial(steps_ms, prompt.read, prompt.write)
            # What is left without our threads and the GIL: the cores' shared caches and units.
            other = stack.enter_context(get_context("spawn").Pool(1, _fill, [settings]))
            elsewhere = partial(other.apply, _read_and_write)
            elsewhere()
            contenders[f"{name}, by another program"] = partial(steps_ms, elsewhere)
        rounds = take_turns(contenders, 5)
    for title, figure in (("mean", mean), ("99th percentile", lambda s: quantiles(s, n=100)[-1])):
        samples = {name: list(map(figure, steps)) for name, steps in rounds.items()}
        print_ratios(f"A decode step on a core of its own, beside a tier: {title}", "ms", samples)


def confine(own_core: int, other_cores: list[int]) -> None:
    """This process gets one core, and its helpers and servers get the rest."""
    own = psutil.Process()
    for process in (own, *own.children(recursive=True)):
        for thread in process.threads():
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread.id, [own_core] if process is own else other_cores)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; needs 6 GiB")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--tiers", nargs="+", choices=_TIERS, default=_TIERS)
    args = parser.parse_args()
    os.environ |= {"TORCH_CPU_PLATFORM": "1", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.folder)))
        # Before the servers start, since they use the same disk in the background.
        for chunk_bytes in _CHUNK_BYTES * ("disk" in args.only):
            compare_disk(folder, chunk_bytes)
        if "fill" in args.only:
            compare_fill(folder / "full-valkey")
        port, _ = stack.enter_context(valkey_server(folder / "valkey"))
        tiers = {
            "fs": {"type": "fs", "root_dir": str(folder / "fs"), "max_bytes": "1GiB"},
            "valkey": valkey_at(port),
        }
        if "valkey" in args.only:
            limit = partial(valkey_benchmark, port, _SERVER_BYTES)
            compare_reads(tiers["valkey"], {"valkey-benchmark, 2 MiB values": limit})
        if {"s3", "encrypted", "gil", "mixed", "steps"} & set(args.only) and "s3" in args.tiers:
            tiers["s3"] = s3 = stack.enter_context(s3_server(folder / "s3"))
        tiers = {name: settings for name, settings in tiers.items() if name in args.tiers}
        if "s3" in args.only and "s3" in tiers:
            compare_reads(s3, {"boto3, plain objects": plain_objects(s3, _SERVER_BYTES)})
        for settings in tiers.values() if "encrypted" in args.only else ():
            compare_encrypted(settings)
        for settings in tiers.values() if "gil" in args.only else ():
            compare_gil(settings)
        for settings in tiers.values() if "mixed" in args.only else ():
            compare_mixed(settings)
        if "steps" in args.only:
            compare_steps(folder, tiers)


if __name__ == "__main__":
    main()
