"""Reads from each tier beside the disk's limit and vLLM's fs tier, and what busy tiers cost."""

import argparse
import json
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tests.servers import s3_server, valkey_server
from vllm_kv_offload_plugin.storage import create_tiers
from vllm_kv_offload_plugin.storage.benchmark import TierBench

from .report import compare

MIB = 1 << 20
PARALLEL = 8


def rate(size: int, action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return size / (time.perf_counter() - started) / 1e9


def written(settings: dict[str, object], chunk_bytes: int, size: int) -> TierBench:
    bench = TierBench(*create_tiers([settings]), chunk_bytes, size)
    bench.write()
    return bench


def disk_limits(folder: Path, chunk_bytes: int, size: int) -> dict[str, Callable[[], float]]:
    file = folder / "plain"
    file.write_bytes(os.urandom(MIB) * (size // MIB))
    os.sync()
    # Huge pages for their buffers, as the pool has. With small ones a disk can be far slower.
    env = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    dd = ["dd", f"if={file}", "of=/dev/null", f"bs={chunk_bytes}", "iflag=direct", "status=none"]
    share = size // PARALLEL
    fio = ["fio", "--name=read", f"--filename={file}", "--readonly", "--direct=1", "--thread"]
    fio += [f"--bs={chunk_bytes}", f"--numjobs={PARALLEL}", f"--size={share}"]
    fio += ["--iomem=malloc", f"--iomem_align={2 * MIB}"]
    fio += [f"--offset_increment={share}", "--group_reporting", "--output-format=json"]

    def run_fio() -> float:
        report = json.loads(subprocess.check_output(fio, env=env))
        return report["jobs"][0]["read"]["bw_bytes"] / 1e9

    limits = {f"fio, O_DIRECT, {PARALLEL} threads": run_fio} if shutil.which("fio") else {}
    return limits | {"dd, O_DIRECT": lambda: rate(size, lambda: subprocess.check_call(dd, env=env))}


def vllm_reader(folder: Path, view: memoryview, chunk_bytes: int) -> Callable[[int], None]:
    """The call in which vLLM's fs tier reads one request's blocks, on one thread."""
    from vllm.v1.kv_offload.tiering.fs.io import batch_load_block, batch_store_block

    chunks = range(len(view) // chunk_bytes)
    paths = [str(folder / "vllm" / f"{n % 64}/{n}") for n in chunks]
    offsets = [n * chunk_bytes for n in chunks]
    batch_store_block(paths, view, offsets, chunk_bytes)

    def read(requests: int) -> None:
        def load(n: int) -> None:
            batch_load_block(paths[n::requests], view, offsets[n::requests], chunk_bytes)

        with ThreadPoolExecutor(requests) as threads:
            list(threads.map(load, range(requests)))

    return read


def compare_disk_reads(folder: Path, chunk_bytes: int, size: int) -> None:
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        ours = written(
            {"type": "fs", "root_dir": scratch, "max_bytes": 2 * size}, chunk_bytes, size
        )
        theirs = vllm_reader(Path(scratch), ours.pool.data, chunk_bytes)
        contenders = {
            **disk_limits(Path(scratch), chunk_bytes, size),
            "fs, one request": ours.read,
            "vLLM's fs, one request": lambda: rate(size, lambda: theirs(1)),
            f"vLLM's fs, {PARALLEL} requests": lambda: rate(size, lambda: theirs(PARALLEL)),
        }
        compare(title(size, chunk_bytes), "GB/s", contenders, rounds=15)


def compare_tier_reads(tiers: dict[str, dict], chunk_bytes: int, size: int) -> None:
    prompts = {name: written(settings, chunk_bytes, size) for name, settings in tiers.items()}
    contenders = {name: prompt.read for name, prompt in prompts.items()}
    compare(f"{title(size, chunk_bytes)}, servers on loopback", "GB/s", contenders)


def title(size: int, chunk_bytes: int) -> str:
    return f"Reading {size // MIB} MiB in chunks of {chunk_bytes >> 10} KiB"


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
    parser.add_argument("--fs-only", action="store_true", help="skip the servers and the engine")
    args = parser.parse_args()
    os.environ["TORCH_CPU_PLATFORM"] = "1"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=args.folder)))
        # Before the servers start, since they use the same disk in the background.
        compare_disk_reads(folder, 2 * MIB, 1024 * MIB)
        compare_disk_reads(folder, 64 << 10, 256 * MIB)
        if args.fs_only:
            return
        bound = ("--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru")
        port, _ = stack.enter_context(valkey_server(folder / "valkey", *bound))
        tiers = {
            "fs": {"type": "fs", "root_dir": str(folder / "fs"), "max_bytes": "1GiB"},
            "valkey": {"type": "valkey", "url": f"valkey://127.0.0.1:{port}"},
            "s3": stack.enter_context(s3_server(folder / "s3")),
        }
        compare_tier_reads(tiers, 2 * MIB, 256 * MIB)
        compare_tier_reads(tiers, 64 << 10, 64 * MIB)
        compare_steps(folder, tiers)


if __name__ == "__main__":
    main()
