"""Each tier beside the limit of its disk or server, and what a busy tier costs the engine."""

import argparse
import base64
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path

from tests.servers import s3_server, valkey_server
from vllm_kv_offload_plugin.storage import create_tiers
from vllm_kv_offload_plugin.storage.benchmark import TierBench

from .gil import seconds_held
from .limits import MIB, PARALLEL, VllmFs, fio, plain_objects, valkey_benchmark
from .report import compare

_CHUNK_BYTES = (16 << 10, 64 << 10, 2 * MIB)
_DISK_BYTES, _SERVER_BYTES = 512 * MIB, 256 * MIB
_VALKEY_BYTES = 1024 * MIB
_PARTS = ("disk", "valkey", "s3", "encrypted", "gil", "fill", "steps")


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


@contextmanager
def prompts_in(settings: dict) -> Iterator[dict[str, TierBench]]:
    with ExitStack() as stack:
        yield {
            named(size): stack.enter_context(closing(written(settings, size, _SERVER_BYTES)))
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
    def held(prompt: TierBench) -> float:
        return 1000 * seconds_held(prompt.read) / (_SERVER_BYTES / 1e9)

    with prompts_in(settings) as prompts:
        contenders = {name: partial(held, prompt) for name, prompt in prompts.items()}
        compare(f"{settings['type']}, the GIL held for each GB read", "ms", contenders, rounds=3)


def compare_fill(folder: Path) -> None:
    def share(chunk_bytes: int) -> float:
        bound = ("--maxmemory", _VALKEY_BYTES, "--maxmemory-policy", "allkeys-lru")
        with valkey_server(folder, *bound) as (port, _):
            written(valkey_at(port), chunk_bytes, _VALKEY_BYTES * 5 // 4)
            (tier,) = create_tiers([valkey_at(port)])
            with closing(tier):
                sizes = tier.exact_sizes(list(tier.scan()))
        # What is left of a pack beyond whole chunks is its head. An index is less than a chunk.
        return 100 * sum(size - size % chunk_bytes for size in sizes) / _VALKEY_BYTES

    contenders = {named(size): partial(share, size) for size in _CHUNK_BYTES}
    compare("KV as a share of a full Valkey's maxmemory", "%", contenders, rounds=1)


def valkey_at(port: int) -> dict[str, object]:
    return {"type": "valkey", "url": f"valkey://127.0.0.1:{port}"}


def compare_steps(folder: Path, tiers: dict[str, dict]) -> None:
    os.environ |= {"TORCH_CPU_PLATFORM": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR"}
    import torch
    from torch_cpu_platform.tiny_models import write_models
    from vllm import LLM, SamplingParams

    write_models(folder)
    options = {
        "enforce_eager": True,
        "skip_tokenizer_init": True,
        "kv_cache_memory_bytes": 16 * MIB,
    }
    llm = LLM(str(folder / "full"), dtype="float32", block_size=32, max_model_len=512, **options)
    torch.set_num_threads(1)
    sampling = SamplingParams(temperature=0, max_tokens=200, ignore_eos=True, detokenize=False)

    def step_ms(prompt: TierBench | None = None) -> float:
        done = threading.Event()

        def churn() -> None:
            while prompt and not done.is_set():
                prompt.read()
                prompt.write()

        busy = threading.Thread(target=churn)
        busy.start()
        started = time.perf_counter()
        llm.generate([{"prompt_token_ids": [5] * 8}] * 4, sampling, use_tqdm=False)
        seconds = time.perf_counter() - started
        done.set()
        busy.join()
        return 1000 * seconds / sampling.max_tokens

    step_ms()
    contenders = {"no tier": step_ms}
    for name, settings in tiers.items():
        contenders[f"{name}, saturated"] = partial(step_ms, written(settings, 2 * MIB, 64 * MIB))
    compare("A decode step, while a tier in the same process reads and writes", "ms", contenders, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="on the disk to measure; needs 6 GiB")
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS)
    args = parser.parse_args()
    os.environ["TORCH_CPU_PLATFORM"] = "1"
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
        if {"s3", "encrypted", "gil", "steps"} & set(args.only):
            tiers["s3"] = s3 = stack.enter_context(s3_server(folder / "s3"))
        if "s3" in args.only:
            compare_reads(s3, {"boto3, plain objects": plain_objects(s3, _SERVER_BYTES)})
        for settings in tiers.values() if "encrypted" in args.only else ():
            compare_encrypted(settings)
        for settings in tiers.values() if "gil" in args.only else ():
            compare_gil(settings)
        if "steps" in args.only:
            compare_steps(folder, tiers)


if __name__ == "__main__":
    main()
