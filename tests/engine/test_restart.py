"""A new engine reloads from disk what a killed one computed."""

import time

import pytest

from .harness import BLOCK_TOKENS, engine, last_usable, prompt, transfer_config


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
