"""A new engine reloads from disk what a stopped or killed one computed."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from .harness import BLOCK_TOKENS, engine, last_usable, prompt, server, transfer_config


@pytest.mark.parametrize(
    ("kind", "tp"), [pytest.param("swa", 1, marks=pytest.mark.extra), ("mamba", 1), ("swa", 2)]
)
def test_hybrid_reloads_after_sigkill(models, tmp_path, kind, tp):
    """The full-attention model does the same in test_shared_tiers.py."""
    config = transfer_config(secondary_tiers=[{"type": "fs", "root_dir": str(tmp_path)}])
    tokens, chat = prompt(700, "restart"), prompt(200, "chat")
    with engine(models / kind, config, tensor_parallel_size=tp) as first:
        chat += first.ask(chat, 184).tokens + prompt(20, "question")
        cold_chat = first.cold(chat)
        cold = first.ask(tokens).tokens
        time.sleep(1)
        first.kill()
    with engine(models / kind, config, fresh=True, tensor_parallel_size=tp) as second:
        second.llm.collective_rpc("overwrite_kv_cache")
        assert second.ask(tokens) == (cold, last_usable(700, BLOCK_TOKENS[kind]))
        assert second.ask(chat) == (cold_chat, last_usable(384, BLOCK_TOKENS[kind]))
    assert not list((tmp_path / "kv-offload-v1/tmp").iterdir())


def test_sigterm_after_a_burst_loses_no_answered_prompt(models, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", raising=False)
    tier = {"type": "SlowTier", "module_path": "tests.engine.slow_tier", "root_dir": str(tmp_path)}
    config = transfer_config(secondary_tiers=[tier], load_or_recompute=False)
    prompts = [prompt(300, f"burst {n}") for n in range(16)]
    with server(models / "full", config, tmp_path / "first") as first:
        with ThreadPoolExecutor(len(prompts)) as clients:
            cold = list(clients.map(first.ask, prompts))
        first.process.terminate()
        first.process.join(60)
        assert not first.process.is_alive()
    with server(models / "full", config, tmp_path / "second") as second:
        assert [second.ask(tokens) for tokens in prompts] == [(a.tokens, 288) for a in cold]
