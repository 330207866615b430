"""`ls`, `verify`, `prune` and `erase`, on each real tier."""

import json
import os
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest

from vllm_kv_offload_plugin import Record
from vllm_kv_offload_plugin.cache.authors import author_of
from vllm_kv_offload_plugin.cli import main
from vllm_kv_offload_plugin.storage import s3
from vllm_kv_offload_plugin.storage.format import grid, record
from vllm_kv_offload_plugin.storage.format.labels import label_keys, write_label
from vllm_kv_offload_plugin.testing.tiers import buffers, open_tier, read_back

from ..servers import free_port, s3_server, valkey_cluster, valkey_server
from ..storage.requests import NAMESPACE, Prompt

OLD, NEW = b"old-one.", b"new-one."
DAY_NS = 86_400 * 10**9


def put(tier, model, count, age_days=0):
    used_ns = time.time_ns() - age_days * DAY_NS
    keys = [model + os.urandom(24) for _ in range(count)]
    tier.write([Record(k, record.seal(k, buffers(8192)), used_ns - n) for n, k in enumerate(keys)])
    write_label(tier, model, f"org/{model.decode()}\x1b (vLLM 0.35, TP 1, PP 1)", used_ns)
    return keys


@pytest.fixture
def cli(capsys):
    """Returns the rows, or the error."""

    def cli(*arguments):
        status = main([*map(str, arguments), "--json"])
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)

    return cli


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "kv cachè"
    tier = open_tier({"type": "fs", "root_dir": str(root), "max_bytes": "64MiB"})
    yield root, tier
    tier.close()


@pytest.fixture(
    params=["fs", "valkey", *(pytest.param(k, marks=pytest.mark.slow) for k in ("cluster", "s3"))]
)
def store(request, tmp_path):
    """How the command line names a tier, and the tier."""
    with ExitStack() as stack:
        if request.param == "fs":
            yield request.getfixturevalue("folder")
            return
        if request.param == "s3":
            settings = stack.enter_context(s3_server(tmp_path)) | {"prefix": "mine"}
            name = f"s3://cache/mine?endpoint={settings['endpoint']}"
        elif request.param == "cluster":
            name = f"valkey://127.0.0.1:{stack.enter_context(valkey_cluster(tmp_path))}"
            settings = {"type": "valkey", "url": name}
        else:
            url = f"valkey://127.0.0.1:{stack.enter_context(valkey_server(tmp_path))[0]}"
            settings = {"type": "valkey", "url": url, "key_prefix": "[odd]*"}
            name = json.dumps({"cpu_bytes_to_use": 1, "secondary_tiers": [settings]})
        tier = open_tier(settings)
        yield name, tier
        tier.close()


def test_list_verify_and_prune_by_model(cli, store):
    name, tier = store
    assert cli("ls", name) == []
    old, new = put(tier, OLD, 5), put(tier, NEW, 3)
    assert [(r["model_id"], r["model"].split()[0], r["records"]) for r in cli("ls", name)] == [
        (OLD.hex(), "org/old-one.", 6),
        (NEW.hex(), "org/new-one.", 4),
    ]
    assert cli("verify", name)[0]["bad"] == 0
    tier.delete(old[:3])
    damaged = [buffers(8192 + 64), buffers(10), record.seal(old[3], buffers(8192))]
    tier.write(
        [Record(key, value, time.time_ns()) for key, value in zip(old, damaged, strict=False)]
    )
    assert "3 bad record(s)" in cli("verify", name)
    assert cli("verify", name, "--model", "org/new-one.")[0]["bad"] == 0
    assert set(cli("verify", name, "--delete")[0]["bad_keys"]) == {key.hex() for key in old[:3]}
    assert cli("prune", name, "--model", OLD.hex(), "--dry-run")[0]["deleted_records"] == 3
    assert tier.contains(old) == [False] * 3 + [True] * 2
    assert cli("prune", name, "--older-than", "1h")[0]["deleted_records"] == 0
    assert cli("prune", name, "--model", OLD.hex())[0]["deleted_records"] == 3
    assert tier.contains(old + new) == [False] * 5 + [True] * 3
    stranger = Record(os.urandom(32), buffers(100), time.time_ns())
    tier.write([stranger])
    assert cli("prune", name, "--max-bytes", "0")[0]["kept_records"] == 0
    assert tier.contains([*new, stranger.key]) == [False] * 3 + [str(name).startswith("s3:")]


@pytest.mark.slow
def test_s3_prune_keeps_what_is_used_and_takes_tails_before_heads(cli, tmp_path, mocker):
    def next_period():
        time.sleep(3.1 - time.time() % 3)

    mocker.patch.object(s3, "_USE_PERIOD_S", 3)
    mocker.patch.object(grid, "chunks_in", lambda *sizes: 10)
    with s3_server(tmp_path) as settings:
        tier = open_tier(settings | {"tokens_per_object": 16})
        name = f"s3://cache?endpoint={settings['endpoint']}"
        busy, idle = (Prompt(tier, [text] * 30, label="model") for text in ("busy", "idle"))
        for prompt in (busy, idle):
            next_period()
            prompt.write()
        next_period()
        copies = mocker.spy(tier._client, "copy_object")
        assert [busy.write(), busy.write()] == [0, 0]  # As after each of two hits.
        assert copies.call_count == 7, "each pack, index and label is marked once"
        hits = []
        for packs in range(5, 0, -1):
            cli("prune", name, "--max-bytes", f"{packs * 46}kB")
            hits.append((busy.hit(), idle.hit()))
        assert hits == [(30, 20), (30, 10), (30, 0), (20, 0), (10, 0)]


def test_verify_knows_packs_and_leaves_a_newer_format_alone(cli, store):
    name, tier = store
    write_label(tier, NAMESPACE.model, "model", time.time_ns())
    Prompt(tier, range(20)).write()
    Prompt(tier, ["old"] * 16).write_version_1()
    tier.delete(label_keys(NAMESPACE.model)[:1])
    keys = [NAMESPACE.model[:8] + os.urandom(24) for _ in range(2)]
    head = np.frombuffer(b"KVOP\4\0\0\0", np.uint8)
    newer = [record.seal(keys[0], buffers(100), version=4), [head, *buffers(100)]]
    tier.write([Record(key, value, time.time_ns()) for key, value in zip(keys, newer, strict=True)])
    (row,) = cli("verify", name, "--delete")
    assert (row["bad"], row["newer_format"], tier.contains(keys)) == (0, 2, [True, True])


def test_prune_by_age_and_size_takes_tails_first_and_corrects_the_ledger(cli, folder):
    root, tier = folder
    old, new = put(tier, OLD, 5, age_days=8), put(tier, NEW, 5)
    (root / "kv-offload-v1/00/notes.txt").write_text("not ours")
    used = tier.usage()[0]
    assert cli("prune", root, "--older-than", "1w")[0]["deleted_records"] == 6
    assert cli("prune", root, "--max-bytes", "20KiB")[0]["kept_records"] == 3
    assert tier.contains(old + new) == [False] * 5 + [True] * 2 + [False] * 3
    assert cli("ls", root)[0]["model"].startswith("org/new")
    assert tier.usage()[0] <= used - 8 * 8192
    assert (root / "kv-offload-v1/00/notes.txt").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prune", "--max-bytes", "500"], "500 has no unit, so it would be 500 bytes"),
        (["prune", "--max-bytes", "1.5"], "as in 1.5GiB"),
        (["prune", "--max-bytes", "512000"], "has no unit"),
        (["prune", "--older-than", "7"], "is not an age"),
        (["prune", "--older-than", "6M"], "m (minutes)"),
        (["plan", "--ram", "1GiB,64"], "64 has no unit"),
        (["plan", "--disk", "2"], "2 has no unit"),
        (["plan", "--token-bytes", "128"], "128 has no unit"),
        (["bench", "--size", "256", "--tier"], "256 has no unit"),
    ],
)
def test_a_number_that_lacks_its_unit_is_refused(cli, folder, capsys, arguments, message):
    root, tier = folder
    keys = put(tier, OLD, 3, age_days=1)
    with pytest.raises(SystemExit, match="2"):
        cli(*arguments, root)
    assert message in capsys.readouterr().err and all(tier.contains(keys))


@pytest.mark.parametrize(("bound", "kept"), [("500G", 4), (500 << 30, 4), ("100B", 0)])
def test_prune_takes_a_unit_or_a_plain_count_of_bytes(cli, folder, bound, kept):
    root, tier = folder
    put(tier, OLD, 3)
    assert cli("prune", root, "--max-bytes", bound)[0]["kept_records"] == kept


@pytest.mark.slow
def test_each_checkpoint_of_a_model_has_its_own_id(cli, folder, tmp_path):
    import torch
    from safetensors.torch import save_file

    from vllm_kv_offload_plugin.worker.identity import Engine, Identity

    root, tier = folder
    model, keys = torch.nn.Linear(64, 64), []
    for _ in range(2):
        model.weight.data.neg_()
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        namespace = Identity(Engine("chat", {}, [], (str(tmp_path), None), lambda: [model]), 0)()
        keys.append(namespace.model[:8] + os.urandom(24))
        tier.write([Record(keys[-1], record.seal(keys[-1], buffers(100)), time.time_ns())])
    assert {row["model_id"] for row in cli("ls", root)} == {key[:8].hex() for key in keys}
    cli("prune", root, "--model", keys[0][:8].hex())
    assert tier.contains(keys) == [False, True]


def test_looking_changes_nothing(cli, folder, tmp_path):
    def state():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}

    root, tier = folder
    put(tier, OLD, 200, age_days=1)
    tier.close()
    before = state()
    lower = json.dumps({"type": "fs", "root_dir": str(root), "max_bytes": "1MiB"})
    for name in (root, root / "kv-offload-v1", lower):
        assert cli("ls", name)[0]["records"] == cli("verify", name)[0]["records"] == 201
        assert cli("prune", name, "--max-bytes", "0", "--dry-run")[0]["deleted_records"] == 201
    read_only = json.dumps({"type": "fs", "root_dir": str(root), "access_mode": "READ"})
    assert cli("ls", tmp_path) == cli("prune", read_only, "--max-bytes", "0") == []
    assert "is read-only" in cli("bench", "--no-copies", "--tier", read_only)
    assert state() == before


def test_trials_evict_nothing_whatever_the_bound(cli, folder):
    root, tier = folder
    keys, files = put(tier, OLD, 200, age_days=1), set(root.rglob("*"))
    lower = [{"type": "fs", "root_dir": str(root), "max_bytes": "1MiB"}]
    config = json.dumps({"cpu_bytes_to_use": "1GiB", "secondary_tiers": lower})
    assert cli("check", config)["ok"]
    assert cli("bench", "--no-copies", "--tier", config, "--size", "4MiB", "--rounds", "1")
    assert all(tier.contains(keys)) and set(root.rglob("*")) == files


def test_safe_beside_a_writer(cli, folder):
    root, tier = folder
    stop, problems = threading.Event(), []

    def engine():
        while not stop.is_set():
            key = put(tier, NEW, 4)[0]
            found = read_back(tier, key, 8192 + 64)
            problems.extend(
                {found} - {None, Record(key, record.seal(key, buffers(8192))).to_bytes()}
            )

    writer = threading.Thread(target=engine)
    writer.start()
    try:
        for _ in range(10):
            assert cli("verify", root)[0]["bad"] == 0
            assert cli("prune", root, "--max-bytes", "0")[0]["kept_records"] == 0
        assert writer.is_alive()
    finally:
        stop.set()
        writer.join()
    assert not problems


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prune", "."], "Say what to delete"),
        (["prune", ".", "--model", "other"], "No model is called 'other'"),
        (["prune", ".", "--model", "", "--max-bytes", "0"], "--model is empty"),
        (["ls", "~nobody-at-all/kv"], "can't be reached"),
        (["ls", "absent"], "There is no folder or file absent"),
        (["ls", '{"cpu_bytes_to_use": 1}'], "no secondary_tiers"),
        (["ls", '{"secondary_tiers": ["fs"]}'], "must be a list of objects"),
        (["ls", "http://:hunter2@127.0.0.1"], "expected valkey://"),
        (["ls", "unix://:hunter2@/absent/socket"], "Tier 1:valkey failed"),
    ],
)
def test_bad_input(cli, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    error = cli(*arguments)
    assert message in error and "hunter2" not in error


def test_erase_removes_one_tenant_or_salt_and_counts_what_earlier_releases_stored(cli, store):
    name, tier = store
    authors = [("acme", "first"), ("acme", "second"), ("acme", None), ("other", "third")]
    prompts = [Prompt(tier, [f"{a}"] * 20, label="model", author=author_of(*a)) for a in authors]
    prompts.append(Prompt(tier, ["nobody's"] * 20, label="model"))
    for prompt in prompts:
        prompt.write()

    def erase(*options):
        (row,) = cli("erase", *options, "--tier", name, "--no-servers")
        return row["deleted_records"], row["older_records"], [p.hit() for p in prompts]

    assert not any(b"acme" in listing.key for listing in tier.scan())
    assert erase("--salt", "first") == (2, 0, [0, 20, 20, 20, 20])
    assert erase("--tenant", "acme") == (4, 0, [0, 0, 0, 20, 20])
    Prompt(tier, ["old"] * 16).write_version_1()
    old = Prompt(tier, ["old"] * 16, author=author_of(salt="first"))
    deleted, older, hits = erase("--salt", "first")
    assert (deleted, hits[3:], old.hit()) == (0, [20, 20], 16)
    assert erase("--salt", "first", "--older-too") == (older, 0, [0, 0, 0, 20, 0])
    assert old.hit() == 0


def test_erase_names_what_it_lacks(cli, folder, monkeypatch):
    monkeypatch.delenv("KV_OFFLOAD_ADMIN_KEY", raising=False)
    assert "--tier" in cli("erase", "--tenant", "acme", "--no-servers")
    assert "empty" in cli("erase", "--tenant", "", "--tier", folder[0], "--no-servers")
    assert "KV_OFFLOAD_ADMIN_KEY" in cli("erase", "--tenant", "acme", "--server", "127.0.0.1:9")


def test_erase_goes_on_past_a_tier_that_is_down_and_then_fails(cli, folder):
    root, tier = folder
    (prompt := Prompt(tier, range(20), author=author_of("acme"))).write()
    down = f"valkey://127.0.0.1:{free_port()}"
    said = cli("erase", "--tenant", "acme", "--tier", down, "--tier", root, "--no-servers")
    assert "not complete" in said and prompt.hit() == 0
