"""What a client of `vllm serve` sees, beside vLLM's own connector."""

import json
import random
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from statistics import median, quantiles
from typing import NamedTuple
from urllib.request import Request, urlopen

from torch_cpu_platform.tiny_models import write_models

from tests.engine.harness import Server, last_usable, prompt, server

from .engines import BLOCK_TOKENS, both
from .report import print_ratios, take_turns

_LENGTHS = (512, 2048, 4096)
_TOKEN_BYTES = 2048
_DEVICE_TOKENS, _RAM_TOKENS = 8192, 24_576
_CHATS, _CLIENTS, _TURNS, _ANSWER = 24, 4, 120, 32


class Reply(NamedTuple):
    first_token_ms: float
    tokens: list[int]
    cached: int


def stream(to: Server, tokens: list[int], output_tokens: int) -> Reply:
    body = {"prompt": tokens, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    request = Request(
        to.url + "/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    started = time.perf_counter()
    with urlopen(request, timeout=120) as response:
        events = [
            (time.perf_counter(), json.loads(line[6:]))
            for line in response
            if line.startswith(b"data: {")
        ]
    said = [t for _, event in events for choice in event["choices"] for t in choice["token_ids"]]
    details = events[-1][1]["usage"]["prompt_tokens_details"] or {}
    return Reply(1000 * (events[0][0] - started), said, details.get("cached_tokens", 0))


def _settle(to: Server) -> None:
    time.sleep(0.3)  # For writes to the disk, which vLLM's connector does not wait for.
    to.post("/reset_prefix_cache")


def first_tokens(to: Server, seeds: "count[int]") -> dict[str, float]:
    times, seed = {}, next(seeds)
    for length in _LENGTHS:
        tokens = prompt(length + 1, seed)
        for source in ("recompute", "RAM hit", "disk hit"):
            if source == "disk hit":
                to.post("/reset_prefix_cache?reset_external=true")
                stream(to, [5], 1)  # Ours fingerprints the weights again after such a reset.
            reply = stream(to, tokens, 1)
            assert reply.cached == last_usable(length + 1, BLOCK_TOKENS) * (source != "recompute")
            times[f"{source}, {length} tokens"] = reply.first_token_ms
            _settle(to)
    return times


def ram_hits(to: Server, seeds: "count[int]") -> dict[str, float]:
    times, seed = {}, next(seeds)
    for length in _LENGTHS[:2]:
        tokens = prompt(length + 1, seed)
        replies = []
        for _ in range(4):
            replies.append(stream(to, tokens, 1))
            _settle(to)
        assert [reply.cached for reply in replies] == [0, length, length, length]
        times[f"{length} tokens"] = median(reply.first_token_ms for reply in replies[1:])
    return times


def chats(to: Server, seeds: "count[int]") -> dict[str, float]:
    """Each client takes its chats in turn. One in eight ends after a turn, and a new one begins."""
    seed = next(seeds)

    def client(number: int) -> list[tuple[Reply, int]]:
        rng = random.Random(f"{seed} {number}")
        histories: list[list[int]] = [[] for _ in range(_CHATS // _CLIENTS)]
        replies = []
        for turn in range(_TURNS // _CLIENTS):
            chat = turn % len(histories)
            tokens = histories[chat] + prompt(rng.randint(100, 600), (seed, number, turn))
            replies.append((reply := stream(to, tokens, _ANSWER), len(tokens)))
            ends = rng.random() < 1 / 8 or len(tokens) > 3500
            histories[chat] = [] if ends else tokens + reply.tokens
        return replies

    started = time.perf_counter()
    with ThreadPoolExecutor(_CLIENTS) as clients:
        replies = [reply for part in clients.map(client, range(_CLIENTS)) for reply in part]
    seconds, waits = time.perf_counter() - started, [r.first_token_ms for r, _ in replies]
    return {
        "requests": len(replies) / seconds,
        "median time to first token": median(waits),
        "p99 time to first token": quantiles(waits, n=100, method="inclusive")[-1],
        "tokens that hit": 100 * sum(r.cached for r, _ in replies) / sum(n for _, n in replies),
    }


def _compare(
    folder: Path, load: object, rounds: int, *, disk: bool, **settings: int
) -> dict[str, dict]:
    """For each figure, each contender's samples. The first round is a warm-up."""
    with ExitStack() as stack:
        contenders = {}
        for name in both():
            tiers = {"secondary_tiers": [{"type": "fs", "root_dir": str(folder / name)}]}
            config = both(
                cpu_bytes_to_use=_RAM_TOKENS * _TOKEN_BYTES, **(tiers if disk else settings)
            )
            args = {"max_model_len": 4608, "kv_cache_memory_bytes": _DEVICE_TOKENS * _TOKEN_BYTES}
            running = server(folder / "full", config[name], folder / f"{name}.log", **args)
            contenders[name] = partial(load, stack.enter_context(running), count())
        runs = take_turns(contenders, 1 + rounds)
    figures: dict[str, dict] = defaultdict(dict)
    for name, rows in runs.items():
        for figure in rows[0]:
            figures[figure][name] = [row[figure] for row in rows[1:]]
    return figures


def run(folder: Path) -> None:
    write_models(folder)
    for figure, samples in _compare(folder, first_tokens, 7, disk=True).items():
        print_ratios(f"Time to first token, {figure}", "ms", samples)
    in_step = _compare(folder, ram_hits, 9, disk=False, sync_load_budget_bytes=64 << 20)
    for figure, samples in in_step.items():
        print_ratios(f"Time to first token, RAM hit within its step, {figure}", "ms", samples)
    for figure, samples in _compare(folder, chats, 3, disk=False).items():
        unit = {"requests": "1/s", "tokens that hit": "%"}.get(figure, "ms")
        print_ratios(f"Chats, {figure}", unit, samples)
