from concurrent.futures import ThreadPoolExecutor

import pytest

from ..recipes import recipe
from ..servers import wait_until
from .harness import Answer, prompt, server, transfer_config

TOKEN_BYTES = 4 * 2 * 2 * 32 * 4  # Layers, K and V, heads, head size, float32.


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    log = tmp_path_factory.mktemp("serve") / "log"
    with server(models / "full", transfer_config(), log) as running:
        yield running


def test_reload_over_http_shows_in_metrics_and_log(served):
    tokens = prompt(2000, "http")
    cold = served.ask(tokens)
    served.wipe_device()
    assert served.ask(tokens) == (cold.tokens, 1984)
    assert served.metric("vllm:external_prefix_cache_hits_total") == 1984
    for direction in ("load", "store"):
        assert served.metric(f"vllm:kv_offload_{direction}_bytes_total") == 1984 * TOKEN_BYTES
        assert served.metric(f"vllm:kv_offload_{direction}_time_total") > 0
    assert served.metric("vllm:kv_offload_cpu_used_bytes") == 1984 * TOKEN_BYTES
    wait_until(lambda: "vllm:kv_offload_load_bytes=" in served.log.read_text())
    assert "128 MiB of RAM holds up to 65536 tokens" in served.log.read_text()


@pytest.mark.parametrize(
    "sampling", [{}, {"top_k": 50}, {"top_p": 0.9}, {"temperature": 0.8, "top_k": 50, "top_p": 0.9}]
)
def test_sampled_answer_is_the_same_after_a_reload(served, sampling):
    tokens = prompt(300, sampling)

    def sample(seed, loaded):
        served.wipe_device()
        body = {"prompt": tokens, "seed": seed, "ignore_eos": True, "return_token_ids": True}
        answer = Answer.of(served.post("/v1/completions", body | sampling))
        assert answer.cached == loaded
        return answer.tokens

    assert sample(1, loaded=0) == sample(1, loaded=288) != sample(2, loaded=288)


@pytest.mark.parametrize("mode", ["abort", "wait"])
def test_pause_that_clears_the_cache_succeeds_under_load(served, mode):
    known = prompt(700, mode)
    cold = served.ask(known)
    with ThreadPoolExecutor(8) as clients:
        replies = [clients.submit(served.complete, prompt(900, (mode, n)), 60) for n in range(8)]
        wait_until(lambda: served.metric("vllm:num_requests_running") > 0)
        served.post(f"/pause?mode={mode}&clear_cache=true")
        served.post("/resume")
        assert all(reply.result()["choices"] for reply in replies)
    assert served.ask(known) == (cold.tokens, 0)


@pytest.mark.parametrize("ours_first", [True, False])
def test_inside_multi_connector_beside_vllms_own(models, tmp_path, ours_first):
    theirs = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            # 16 blocks: it serves short prompts, and can't keep a long one.
            "cpu_bytes_to_use": 16 * 32 * TOKEN_BYTES,
            "spec_name": "HostCPUSpec",
            "spec_module_path": "torch_cpu_platform.builtin_specs",
        },
    }
    config = recipe("Beside another connector", cpu_bytes_to_use="128MiB")
    children = config["kv_connector_extra_config"]["connectors"]
    children[0] = theirs
    if ours_first:
        children.reverse()
        del config["kv_load_failure_policy"]
    with server(models / "full", config, tmp_path / "log") as multi:
        for length, loaded in ((385, 384), (1025, 1024)):
            tokens = prompt(length, "multi")
            cold = multi.ask(tokens)
            multi.wipe_device()
            assert multi.ask(tokens) == (cold.tokens, loaded)
        ours = 384 + 1024 if ours_first else 1024
        assert multi.metric("vllm:kv_offload_load_bytes_total") == ours * TOKEN_BYTES
        assert multi.metric("vllm:kv_offload_cpu_used_bytes") == (384 + 1024) * TOKEN_BYTES
        assert ("Inside MultiConnector, a failed KV load" in multi.log.read_text()) == ours_first
