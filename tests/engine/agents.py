"""More `openai` clients than a served engine's cache holds. Each waits for its answers."""

import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from openai import OpenAI

from .harness import prompt, server, transfer_config

_AGENTS, _TURNS, _PROMPT_TOKENS = 8, 8, 1500


class Outcome(NamedTuple):
    conversations: list[list[int]]
    computed_tokens: int
    seconds: float


def small_server(model, log, **settings):
    """The device and RAM hold about five conversations."""
    config = transfer_config(cpu_bytes_to_use="8MiB", **settings)
    sizes = {"kv_cache_memory_bytes": 8 << 20, "max_num_batched_tokens": 512}
    return server(model, config, log, served_model_name="tiny", **sizes)


def run_agents(served, seed=0):
    def converse(agent):
        tokens, computed = prompt(_PROMPT_TOKENS, (seed, agent)), 0
        for turn in range(_TURNS):
            tokens += prompt(20, (agent, turn))
            reply = client.completions.create(
                model="tiny",
                prompt=tokens,
                max_tokens=4,
                temperature=0,
                extra_body={"ignore_eos": True, "return_token_ids": True},
            )
            details = reply.usage.prompt_tokens_details
            computed += len(tokens) - (details.cached_tokens if details else 0)
            tokens += reply.choices[0].token_ids
        return tokens, computed

    started = time.perf_counter()
    with (
        OpenAI(base_url=served.url + "/v1", api_key="unused", max_retries=0) as client,
        ThreadPoolExecutor(_AGENTS) as agents,
    ):
        conversations, computed = zip(*agents.map(converse, range(_AGENTS)), strict=True)
    return Outcome(list(conversations), sum(computed), time.perf_counter() - started)
