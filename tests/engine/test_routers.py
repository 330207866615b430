"""Dynamo's own indexer follows a real engine. `make extra` installs it."""

import asyncio
import time

import pytest

from ..recipes import recipe
from ..servers import valkey_server
from .harness import engine, prompt

pytestmark = pytest.mark.extra


def test_dynamos_index_has_ram_and_the_tier(models, tmp_path):
    dynamo = pytest.importorskip("dynamo._core")
    from vllm.config import KVEventsConfig

    address = f"ipc://{tmp_path}/events"
    events = KVEventsConfig(enable_kv_cache_events=True, publisher="zmq", endpoint=address)
    tokens = prompt(700, "routed")

    async def follow(llm):
        router = dynamo.SelectionService(indexer_threads=1)

        async def reaches(*expected):
            deadline = time.monotonic() + 30
            while True:
                llm.ask([5], 1)  # Events are published only in a step.
                scores = await router.overlap_scores({"token_ids": tokens})
                print(scores)
                (own,) = scores["workers"]
                found = [own[f"{medium}_blocks"] for medium in ("device", "host_pinned", "disk")]
                if found == list(expected) or time.monotonic() > deadline:
                    return found == list(expected)
                await asyncio.sleep(0.5)

        worker = {"worker_id": 1, "endpoint": "http://127.0.0.1:1", "kv_events_endpoint": address}
        await router.upsert_worker(worker | {"block_size": 32, "max_num_batched_tokens": 2048})
        await asyncio.sleep(2)  # ZeroMQ drops what is published before a subscriber has joined.
        cold = llm.ask(tokens)
        assert await reaches(21, 21, 21)
        llm.wipe_device()
        assert await reaches(0, 21, 21)
        llm.empty_ram()
        assert await reaches(0, 0, 21)
        assert llm.ask(tokens) == (cold.tokens, 672)
        router.shutdown()

    with valkey_server(tmp_path) as (port, _):
        config = recipe(
            "Behind a router", cpu_bytes_to_use="64MiB", url=f"valkey://127.0.0.1:{port}"
        )
        with engine(models / "full", config, kv_events_config=events) as llm:
            asyncio.run(follow(llm))
