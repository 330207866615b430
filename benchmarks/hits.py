"""Hits from the same RAM on real engines, beside vLLM's own connector."""

import argparse
import random
import tempfile
import time
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch_cpu_platform.tiny_models import write_models

from tests.engine.harness import Engine, engine, prompt, transfer_config
from vllm_kv_offload_plugin import KVOffloadConnector, cli
from vllm_kv_offload_plugin.cli.plan import DEFAULT_STEP_TOKENS
from vllm_kv_offload_plugin.planner.trace import Trace, read_trace

from .engines import (
    BLOCK_TOKENS,
    ONE_LAYER_BLOCK_BYTES,
    both,
    built_in,
    engine_process,
    lazy,
    one_layer_model,
    switch_attention_off,
    use_cpu_platform,
)
from .report import print_ratios

_AT_ONCE = 8


def _replay(running: Engine, trace: Trace, waiting: int) -> float:
    """Each of the trace's blocks becomes a small one. So many requests wait while one runs."""
    from vllm import SamplingParams

    switch_attention_off()
    block_of, core = cache(partial(prompt, BLOCK_TOKENS)), running.llm.llm_engine
    sampling, cached = SamplingParams(max_tokens=1, detokenize=False), 0
    # The policy learns from pauses. By the real clock they would be this CPU's time for the misses.
    now = started = time.monotonic()
    connector = core.engine_core.engine_core.scheduler.connector
    if isinstance(connector, KVOffloadConnector):
        connector._scheduler._clock = lambda: now
    for number, request in enumerate(trace.requests, 1):
        now = started + request.seconds - trace.requests[0].seconds
        tokens = [token for block in request.blocks for token in block_of(block)] + [3]
        core.add_request(str(number), {"prompt_token_ids": tokens}, sampling)
        while core.get_num_unfinished_requests() > waiting * (number < len(trace.requests)):
            cached += sum(output.num_cached_tokens for output in core.step() if output.finished)
    return 100 * cached / BLOCK_TOKENS * trace.block_tokens / trace.prompt_tokens


def replay_trace(folder: Path, options: argparse.Namespace) -> None:
    trace = read_trace(options.trace, options.block_tokens)
    trace = replace(trace, requests=trace.requests[options.skip :][: options.requests])
    model = one_layer_model(folder)
    size, recorded = options.blocks * ONE_LAYER_BLOCK_BYTES, folder / "recorded.jsonl"
    contenders = {"ours": transfer_config(cpu_bytes_to_use=size, record_trace=str(recorded))}
    if options.disk:
        disk = {"type": "fs", "root_dir": str(folder / "disk"), "access_mode": "write"}
        config = transfer_config(cpu_bytes_to_use=size, secondary_tiers=[disk])
        contenders["ours, with a disk that is only written to"] = config
    if not options.ours_only:
        peers = {
            "OffloadingConnector": built_in(cpu_bytes_to_use=size),
            "The same, store_threshold 2": built_in(cpu_bytes_to_use=size, store_threshold=2),
        }
        if options.device_blocks:
            peers["SimpleCPUOffloadConnector, lazy"] = lazy(cpu_bytes_to_use=size)
        contenders = peers | contenders
    longest = (max(len(request.blocks) for request in trace.requests) + 1) * BLOCK_TOKENS
    args = {"max_model_len": longest, "enable_prefix_caching": bool(options.device_blocks)}
    plan = ["plan", str(recorded), "--blocks", str(options.blocks)]
    if options.device_blocks:
        device_bytes = options.device_blocks * ONE_LAYER_BLOCK_BYTES
        # A step shrinks as the trace's blocks do.
        step = max(DEFAULT_STEP_TOKENS // trace.block_tokens, 1) * BLOCK_TOKENS
        args |= {"kv_cache_memory_bytes": device_bytes, "max_num_seqs": 1}
        args |= {"max_num_batched_tokens": step}
        plan += ["--device-blocks", str(options.device_blocks)]
        plan += ["--max-num-batched-tokens", str(step)]
    if options.queue:
        plan += ["--queue", str(options.queue)]
    samples = {}
    for name, config in contenders.items():
        with engine_process(model, config, **args) as call:
            samples[name] = [call(_replay, trace, options.queue)]
    print_ratios(f"Hit ratio with {options.blocks} blocks of RAM", "%", samples)
    print("\nThe planner, on the trace that our engine recorded:")
    cli.main(plan)


def _chat(model: Path, config: dict[str, Any], rounds: int) -> float:
    """Twenty-four chats are open at a time. After each turn, one in five gives way to a new one."""
    rng, hit, asked = random.Random(0), 0, 0
    system = prompt(128, "system")
    chats = [system] * 24
    with engine(model, config, disable_hybrid_kv_cache_manager=False) as running:
        for number in range(rounds):
            turns = rng.sample(range(len(chats)), _AT_ONCE)
            prompts = [chats[n] + prompt(rng.randint(60, 360), (number, n)) for n in turns]
            running.wipe_device()
            for n, tokens, answer in zip(turns, prompts, running.ask_all(prompts, 16), strict=True):
                hit, asked = hit + answer.cached, asked + len(tokens)
                ends = rng.random() < 0.2 or len(tokens) > 1600
                chats[n] = system if ends else tokens + answer.tokens
    return 100 * hit / asked


def chat_on_hybrids(folder: Path, options: argparse.Namespace) -> None:
    write_models(folder)
    size = options.mib << 20
    contenders = both(cpu_bytes_to_use=size)
    for model in ("swa", "mamba"):
        samples = {n: [_chat(folder / model, c, options.rounds)] for n, c in contenders.items()}
        print_ratios(f"{model}: prompt tokens that hit, with {options.mib} MiB", "%", samples)


def main() -> None:
    use_cpu_platform()
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    trace = commands.add_parser("trace", help="replay a trace on a one-layer model")
    trace.add_argument("trace", type=Path)
    trace.add_argument("--blocks", type=int, required=True)
    trace.add_argument("--device-blocks", type=int, default=0, help="default: its cache is off")
    trace.add_argument("--queue", type=int, default=0, help="how many requests wait")
    trace.add_argument("--skip", type=int, default=0, help="leave out the first so many requests")
    trace.add_argument("--requests", type=int, help="replay only so many")
    trace.add_argument("--block-tokens", type=int)
    trace.add_argument("--disk", action="store_true", help="also try ours with a disk")
    trace.add_argument("--ours-only", action="store_true")
    trace.set_defaults(run=replay_trace)
    hybrids = commands.add_parser("hybrids", help="chats on a sliding-window and a Mamba model")
    hybrids.add_argument("--mib", type=int, default=10)
    hybrids.add_argument("--rounds", type=int, default=30)
    hybrids.set_defaults(run=chat_on_hybrids)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        options.run(Path(folder), options)


if __name__ == "__main__":
    main()
