"""One engine fills an fs, a Valkey and an S3 tier, and is killed. Others read them."""

import shutil
import time
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file, save_file

from ..servers import s3_server, valkey_server
from .harness import engine, prompt, transfer_config

PROMPTS = {name: prompt(700, name) for name in ("first", "valkey", "s3", "damage", "update")}


def is_label(file):
    return "0" * 46 in file.stem


@pytest.fixture(scope="module")
def shared(models, tmp_path_factory):
    from valkey import Valkey

    folder = tmp_path_factory.mktemp("tiers")
    model = shutil.copytree(models / "full", folder / "model")
    with valkey_server(folder / "valkey") as (port, _), s3_server(folder / "s3") as s3:
        fs = {"type": "fs", "root_dir": str(folder / "fs"), "max_bytes": "1GiB"}
        valkey = {"type": "valkey", "url": f"valkey://127.0.0.1:{port}"}
        # On a tiny model, computing would rightly win over a slow server.
        config = transfer_config(secondary_tiers=[fs, valkey, s3], load_or_recompute=False)
        state = SimpleNamespace(
            model=model, config=config, valkey=Valkey("127.0.0.1", port), cold={}, files={}, keys={}
        )
        with engine(model, config) as first:
            for name in reversed(PROMPTS):
                first.wipe_device()
                before = set(folder.rglob("*.kv"))
                keys_before = set(state.valkey.keys())
                state.cold[name] = first.ask(PROMPTS[name]).tokens
                time.sleep(1)
                files = {file for file in set(folder.rglob("*.kv")) - before if not is_label(file)}
                state.files[name] = sorted(files, key=lambda file: -file.stat().st_size)
                assert len(files) == 4, "a prompt's and an answer's pack and index were not there"
                state.keys[name] = set(state.valkey.keys()) - keys_before
            first.kill()
        yield state


def tier_metric(llm, name, tier):
    llm.wipe_device()
    return llm.metric(f"vllm:kv_offload_tiering_{name}", tier=tier)


def remove(shared, name, from_valkey):
    for file in shared.files[name]:
        file.unlink()
    if from_valkey:
        shared.valkey.delete(*shared.keys[name])


class TestSameWeightsAtAnotherPath:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, shared, models):
        smaller = {"kv_cache_memory_bytes": 12 << 20}
        with engine(models / "full", shared.config, fresh=True, **smaller) as second:
            second.llm.collective_rpc("overwrite_kv_cache")
            yield second

    def test_very_first_request_hits_on_disk(self, llm, shared):
        assert llm.ask(PROMPTS["first"]) == (shared.cold["first"], 672)
        assert tier_metric(llm, "read_bytes", "1:fs") == 4096 + 672 * 2048

    @pytest.mark.parametrize(("name", "tier"), [("valkey", "2:valkey"), ("s3", "3:s3")])
    def test_slower_tier_serves_what_the_faster_lack(self, llm, shared, name, tier):
        remove(shared, name, from_valkey=name == "s3")
        assert tier_metric(llm, "read_bytes", tier) == 0
        assert llm.ask(PROMPTS[name]) == (shared.cold[name], 672)
        assert tier_metric(llm, "read_bytes", tier) > 672 * 2048
        assert shared.files[name][0].exists(), "the disk was not refilled"

    @pytest.mark.parametrize("damage", ["overwritten", "cut short", "swapped", "deleted"])
    def test_bad_record_is_dropped_counted_and_written_again(self, llm, shared, damage):
        llm.empty_ram()
        bad_before = tier_metric(llm, "bad_records", "1:fs")
        hits_before = llm.metric("vllm:kv_offload_hit_tokens", tier="2:valkey")
        file, other = shared.files["damage"][0], shared.files["first"][0]
        content, at = file.read_bytes(), 4096 + 320 * 2048 + 5000
        if damage == "deleted":
            file.unlink()
        else:
            overwritten = content[:at] + bytes(99) + content[at + 99 :]
            damaged = {"overwritten": overwritten, "cut short": content[:at]}
            file.write_bytes(damaged.get(damage) or other.read_bytes())
        assert llm.ask(PROMPTS["damage"]) == (shared.cold["damage"], 672)
        assert tier_metric(llm, "bad_records", "1:fs") == bad_before + (damage != "deleted")
        from_valkey = llm.metric("vllm:kv_offload_hit_tokens", tier="2:valkey") - hits_before
        assert from_valkey == 672 - 320 * (damage in ("overwritten", "cut short"))
        assert file.read_bytes() == content

    def test_live_update_after_a_reset_misses(self, llm, shared):
        llm.empty_ram()
        assert llm.ask(PROMPTS["update"]) == (shared.cold["update"], 672)
        llm.empty_ram()
        llm.llm.collective_rpc("change_one_weight")
        updated = llm.ask(PROMPTS["update"])
        assert updated.cached == 0
        llm.empty_ram()
        assert llm.ask(PROMPTS["update"]) == (updated.tokens, 672)


def test_one_changed_number_at_the_same_path_misses(shared):
    file = shared.model / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.2.mlp.down_proj.weight"][0, 0] += 0.001
    save_file(tensors, shared.model / "changed", metadata={"format": "pt"})
    (shared.model / "changed").replace(file)
    with engine(shared.model, shared.config) as third:
        assert third.ask(PROMPTS["first"]).cached == 0
        third.empty_ram()
        assert third.ask(PROMPTS["first"]).cached == 672
