"""One server under load, seen by a real Prometheus, a real ZMQ subscriber and the command line."""

import json
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest
import yaml
import zmq
from vllm.distributed.kv_events import KVEventBatch

from vllm_kv_offload_plugin.cli import main

from ..servers import prometheus, wait_until
from ..subscriber import Subscriber
from .harness import prompt, server, transfer_config

MONITORING = Path(__file__).parents[2] / "examples/monitoring"
BLOCK_BYTES = 32 * 2048


def listen(endpoint, subscriber, stop):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.connect(endpoint)
        socket.subscribe(b"")
        while not stop.is_set():
            if socket.poll(50):
                subscriber.publish(
                    msgspec.msgpack.decode(socket.recv_multipart()[2], type=KVEventBatch)
                )


@pytest.fixture(scope="module")
def seen(models, tmp_path_factory):
    """RAM holds 40 blocks, the device 32, and the disk about 120."""
    folder = tmp_path_factory.mktemp("observing")
    tier = {"type": "fs", "root_dir": str(folder / "kv"), "max_bytes": "8MiB"}
    config = transfer_config(
        cpu_bytes_to_use=40 * BLOCK_BYTES,
        secondary_tiers=[tier | {"enable_kv_events": True}],
        allow_explain=True,
        self_describing_kv_events=True,
        load_or_recompute=False,
    )
    events = {"enable_kv_cache_events": True, "endpoint": f"ipc://{folder}/events"}
    args = {"kv_cache_memory_bytes": 33 * BLOCK_BYTES, "max_model_len": 1024}
    args |= {"kv_events_config": json.dumps(events), "served_model_name": "tiny"}
    subscriber, stop = Subscriber(), threading.Event()
    with (
        ThreadPoolExecutor() as threads,
        server(models / "full", config, folder / "log", **args) as served,
        prometheus(folder / "prometheus", served.url, MONITORING / "alerts.yaml") as ask,
    ):
        listening = threads.submit(listen, events["endpoint"], subscriber, stop)
        try:
            wait_until(lambda: ask("query", query="up == 1")["result"], 60)
            for turn in range(3):
                prompts = [prompt(330, (turn // 2, n % 8)) for n in range(16)]
                for pair in zip(prompts[::2], prompts[1::2], strict=True):
                    list(threads.map(served.ask, pair))
                time.sleep(1)
            yield SimpleNamespace(served=served, ask=ask, subscriber=subscriber, kv=folder / "kv")
        finally:
            stop.set()
        listening.result()


def test_every_dashboard_query_gives_numbers(seen):
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    for expression in (target["expr"] for panel in panels for target in panel["targets"]):
        query = expression.replace("$__rate_interval", "5m").replace("$model", "tiny")
        values = [float(row["value"][1]) for row in seen.ask("query", query=query)["result"]]
        assert values and all(map(math.isfinite, values)), query


def test_status_agrees_with_vllms_own_counts(seen, capsys):
    assert main(["status", seen.served.url, "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    assert status["prompt_tokens"] == seen.served.metric("vllm:prompt_tokens_total")
    cached = seen.served.metric("vllm:prompt_tokens_cached_by_source_total")
    assert sum(status["hit_tokens"].values()) == cached > 0
    assert status["prefill_seconds"] > 0 and status["tiers"]["1:fs"]["is_up"]


def test_every_alert_reads_real_series_and_only_damage_fires_one(seen):
    def states():
        rules = seen.ask("rules")["groups"][0]["rules"]
        assert {rule["health"] for rule in rules} == {"ok"}
        return {rule["name"] for rule in rules if rule["state"] == "firing"}

    for rule in yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]:
        always = rule["expr"].replace(" > ", " > bool ").replace(" == ", " == bool ")
        assert seen.ask("query", query=always)["result"], rule["alert"]
    assert states() == set()
    tokens = prompt(100, "damaged")
    before = set(seen.kv.rglob("*.kv"))
    seen.served.ask(tokens)
    seen.served.wipe_device()
    for file in set(seen.kv.rglob("*.kv")) - before:
        if file.stat().st_size >= BLOCK_BYTES:
            file.write_bytes(b"damaged")
    seen.served.post("/reset_prefix_cache?reset_external=true")
    told = seen.served.complete(tokens, explain=True)["kv_transfer_params"]["explain"]
    assert told["missed_tokens"] == {"tier_fault": 96, "last_chunk": 4}
    wait_until(lambda: states() == {"KVOffloadBadRecords"})


def test_hit_from_disk_reaches_the_response_and_vllms_own_accounting(seen):
    served, tokens = seen.served, prompt(200, "explained")
    served.ask(tokens)
    served.wipe_device()
    served.post("/reset_prefix_cache?reset_external=true")
    before = served.metric("vllm:prompt_tokens_cached_by_source_total", 'source="disk"')
    told = served.complete(tokens, explain=True)["kv_transfer_params"]["explain"]
    assert math.isfinite(told.pop("saved_seconds"))
    assert told == {
        "prompt_tokens": 200,
        "device_hit_tokens": 0,
        "hit_tokens": {"1:fs": 192},
        "missed_tokens": {"last_chunk": 8},
    }
    assert (
        served.metric("vllm:prompt_tokens_cached_by_source_total", 'source="disk"') == before + 192
    )


def test_subscribers_view_matches_ram_and_the_disk_even_after_a_prune(seen, capsys):
    def views_match():
        seen.served.ask([5], 1)  # Events travel with steps.
        in_ram = seen.served.metric("vllm:kv_offload_cpu_used_bytes") / BLOCK_BYTES
        on_disk = sum(file.stat().st_size // BLOCK_BYTES for file in seen.kv.rglob("*.kv"))
        # The oldest prompt, of ten chunks, may have lost an index already.
        unreachable = on_disk - len(seen.subscriber.chunks("STORAGE"))
        return len(seen.subscriber.chunks("CPU")) == in_ram and 0 <= unreachable <= 10

    wait_until(views_match)
    assert main(["ls", str(seen.kv), "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["model"].startswith("tiny (vLLM") and row["records"] > 20
    assert main(["prune", str(seen.kv), "--max-bytes", "1MiB"]) == 0
    wait_until(lambda: views_match() and 6 <= len(seen.subscriber.chunks("STORAGE")) <= 15)
    # A router would expect this prompt to hit as far as it was told, and it does.
    seen.served.post("/reset_prefix_cache?reset_external=true")
    last_block = prompt(200, "explained")[160:192]
    told = {
        (0, *e.block_hashes)
        for e in seen.subscriber.events
        if getattr(e, "token_ids", 0) == last_block
    }
    assert told and told <= seen.subscriber.chunks("STORAGE")
    assert seen.served.ask(prompt(200, "explained")).cached == 192


def test_warmed_prompt_hits(seen, tmp_path, capsys):
    tokens = prompt(200, "warmed")
    (tmp_path / "prompts").write_text(json.dumps({"prompt": tokens}))
    assert main(["warm", seen.served.url, str(tmp_path / "prompts")]) == 0
    assert "200 tokens" in capsys.readouterr().out
    seen.served.wipe_device()
    assert seen.served.ask(tokens).cached == 192
