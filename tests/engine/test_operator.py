"""`erase` and `pins`, on two servers that share a folder, a Valkey and a bucket."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import count, takewhile

from vllm_kv_offload_plugin.cache.authors import author_of, names_of
from vllm_kv_offload_plugin.cli import main
from vllm_kv_offload_plugin.storage.format.catalog import AUTHOR_IN_KEY
from vllm_kv_offload_plugin.testing.tiers import open_tier

from ..servers import s3_server, valkey_server, wait_until
from .harness import Answer, prompt, server, transfer_config

SALTS = {"goes": "a" * 16, "stays": "b" * 16}
LENGTH, STORED = 200, 192


def ask(served, tenant, seed, **params):
    salt = tenant and f"{SALTS[tenant]}:user {seed}"
    return Answer.of(served.complete(prompt(LENGTH, seed), 4, salt, **params))


def records_of(tenant, tiers):
    """In each tier."""
    found = []
    for settings in tiers:
        with closing(open_tier(settings)) as tier:
            keys = {listing.key for listing in tier.scan()}
        found.append({key for key in keys if author_of(tenant) in names_of(key[AUTHOR_IN_KEY])})
    return found


def test_erased_tenant_hits_nowhere_and_a_pin_outlives_the_servers(
    models, tmp_path, monkeypatch, capsys
):
    def cli(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    monkeypatch.setenv("KV_OFFLOAD_ADMIN_KEY", "c" * 16)
    monkeypatch.setenv("SALTS", ",".join(map("=".join, SALTS.items())))
    with ExitStack() as stores:
        port, _ = stores.enter_context(valkey_server(tmp_path / "valkey"))
        tiers = [
            {"type": "fs", "root_dir": str(tmp_path / "fs")},
            {"type": "valkey", "url": f"valkey://127.0.0.1:{port}"},
            stores.enter_context(s3_server(tmp_path / "s3")),
        ]
        patient = {"load_or_recompute": False, "probe_timeout_s": 10, "lookup_timeout_s": 30}
        config = transfer_config(
            secondary_tiers=tiers, tenant_salts_env="SALTS", max_pinned_bytes="8MiB", **patient
        )
        with (
            server(models / "full", config, tmp_path / "first") as first,
            server(models / "full", config, tmp_path / "second") as second,
        ):
            both = first, second
            cold = {(t, n): ask(first, t, n).tokens for t in SALTS for n in range(3)}
            wait_until(lambda: all(len(keys) == 6 for keys in records_of("stays", tiers)))
            assert [ask(second, *each).cached for each in cold] == [STORED] * 6
            kept, seeds, done = records_of("stays", tiers), count(100), threading.Event()

            def load(served, tenant):
                own = takewhile(lambda _: not done.is_set(), seeds)
                for seed in own:
                    sent[tenant].append(seed)
                    ask(served, tenant, seed)

            sent = {tenant: [] for tenant in SALTS}
            with ThreadPoolExecutor(4) as clients:
                loads = [clients.submit(load, served, t) for served in both for t in SALTS]
                wait_until(lambda: len(sent["goes"]) > 6, 120)
                erased = [*range(3), *sent["goes"][:-2]]
                servers = [f"--server={served.url}" for served in both]
                try:
                    rows = cli("erase", "--tenant", "goes", "--tier", json.dumps(config), *servers)
                finally:
                    done.set()
            assert [each.result() for each in loads] == [None] * 4
            assert all(row["ram_tokens"] >= 3 * STORED and row["device_blocks"] for row in rows[:2])
            assert [row["deleted_records"] >= 6 for row in rows[2:]] == [True] * 3
            assert all(map(set.issubset, kept, records_of("stays", tiers)))
            for served in both:
                assert {ask(served, "goes", n, max_offload_tokens=0).cached for n in erased} == {0}
                served.wipe_device()
                in_ram = [ask(served, "stays", n, kv_load_tiers=[]) for n in range(3)]
                assert in_ram == [(cold["stays", n], STORED) for n in range(3)]

            (file := tmp_path / "pin.json").write_text(
                json.dumps({"prompt": prompt(LENGTH, "pin")})
            )
            assert cli("pins", first.url, "--add", "manual", file)["pins"][0]["tokens"] == STORED
            pinned = ask(first, None, "pin").tokens
            first.process.terminate()
            first.process.join(60)

        with server(models / "full", config, tmp_path / "third") as third:
            wait_until(lambda: third.metric("vllm:kv_offload_cpu_used_tokens") == STORED)
            third.post("/collective_rpc", {"method": "overwrite_kv_cache"})
            assert ask(third, None, "pin", kv_load_tiers=[]) == (pinned, STORED)
            assert cli("pins", third.url, "--release", "manual")["pins"] == []
            assert {ask(third, "goes", n).cached for n in erased} == {0}
            again = [ask(third, "stays", n) for n in range(3)]
            assert again == [(cold["stays", n], STORED) for n in range(3)]
