"""Two replicas behind one server. Each has its own RAM, and they share a disk."""

import json

import pytest

from vllm_kv_offload_plugin.cli import main

from ..servers import wait_until
from .harness import Answer, prompt, server, transfer_config

pytestmark = pytest.mark.extra


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    folder = tmp_path_factory.mktemp("replicas")
    tier = {"type": "fs", "root_dir": str(folder)}
    config = transfer_config(secondary_tiers=[tier], allow_explain=True)
    args = {"data_parallel_size": 2, "api_server_count": 1}
    with server(models / "full", config, folder / "log", **args) as running:
        yield running


def ask(served, rank, tokens, **params):
    """The answer, and how many tokens came from each tier."""
    served.wipe_device()
    reply = served.replica(rank).complete(tokens, explain=True, **params)
    return Answer.of(reply), reply["kv_transfer_params"]["explain"]["hit_tokens"]


@pytest.mark.parametrize(("own", "other"), [(0, 1), (1, 0)])
def test_ram_serves_only_its_own_replica(served, own, other):
    tokens = prompt(700, ("ram", own))
    cold, hits = ask(served, own, tokens)
    assert (cold.cached, hits) == (0, {})
    assert ask(served, own, tokens) == ((cold.tokens, 672), {"0:primary": 672})
    assert ask(served, other, tokens, kv_load_tiers=[{"medium": "CPU"}]) == (cold, {})


@pytest.mark.parametrize(("own", "other"), [(0, 1), (1, 0)])
def test_disk_serves_the_other_replica(served, own, other):
    tokens = prompt(700, ("disk", own))
    cold, _ = ask(served, own, tokens)
    assert cold.cached == 0
    assert ask(served, other, tokens) == ((cold.tokens, 672), {"1:fs": 672})
    label = f'engine="{other}".*tier="1:fs"'
    wait_until(lambda: served.metric("vllm:kv_offload_hit_tokens_total", label) == 672)


def test_replicas_that_hold_half_of_the_experts_each_share_the_disk(models, tmp_path):
    config = transfer_config(
        secondary_tiers=[{"type": "fs", "root_dir": str(tmp_path)}],
        allow_explain=True,
        weights_are_fixed=True,
    )
    args = {"data_parallel_size": 2, "api_server_count": 1, "enable_expert_parallel": True}
    with server(models / "moe", config, tmp_path / "log", **args) as served:
        for own, other in [(0, 1), (1, 0)]:
            cold, _ = ask(served, own, tokens := prompt(700, ("experts", own)))
            assert cold.cached == 0
            assert ask(served, other, tokens) == ((cold.tokens, 672), {"1:fs": 672})


def test_each_replica_has_the_whole_budget(served):
    for rank in (0, 1):
        ask(served, rank, prompt(100, "budget"))
        assert served.metric("vllm:kv_offload_cpu_capacity_bytes", f'engine="{rank}"') == 128 << 20


def test_erasure_and_pin_reach_every_replica(models, tmp_path, monkeypatch):
    monkeypatch.setenv("KV_OFFLOAD_ADMIN_KEY", "c" * 16)
    config = transfer_config(max_pinned_bytes="8MiB")
    args = {"data_parallel_size": 2, "api_server_count": 1}
    with server(models / "full", config, tmp_path / "log", **args) as served:

        def cached(seed, salt=None):
            replicas = map(served.replica, (0, 1))
            return [Answer.of(r.complete(prompt(200, seed), 2, salt)).cached for r in replicas]

        (file := tmp_path / "pin.json").write_text(json.dumps({"prompt": prompt(200, "pin")}))
        assert main(["pins", served.url, "--add", "manual", str(file)]) == 0
        assert [cached("secret", "goes") for _ in range(2)] == [[0, 0], [192, 192]]
        assert main(["erase", "--salt", "goes", "--server", served.url]) == 0
        assert cached("secret", "goes") == [0, 0]
        served.wipe_device()
        assert cached("pin") == [192, 192]
