"""Configurations for vLLM's own connector do what docs/migrating.md says."""

import re
from pathlib import Path

import pytest
from vllm.config import CacheConfig, KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from vllm_kv_offload_plugin import KVOffloadConnector, migration, spec
from vllm_kv_offload_plugin.config import Settings

from ..servers import S3_ENV, s3_server
from ..simulation import vllm_setup
from ..simulation.copies import SimulatedSpec
from ..simulation.scripts import ask

PACKAGE = "vllm_kv_offload_plugin"
TIERING = {"spec_name": "TieringOffloadingSpec", "cpu_bytes_to_use": 1_000_000}
OBJ = {"type": "obj", "store_config": {"bucket": "kv", "endpoint_override": "127.0.0.1:9"}}
PAGE = (Path(__file__).parents[2] / "docs/migrating.md").read_text()


@pytest.fixture
def hits(start, mocker):
    """The tokens that come back under these settings. Tiers are real, and copies simulated."""
    assert set(spec._SPECS.built_in.values()) == {spec.OffloadingSpec}
    mocker.patch.dict(spec._SPECS.built_in, dict.fromkeys(spec._SPECS.built_in, SimulatedSpec))

    def hits(settings):
        defaults = {"spec_name": "CPUOffloadingSpec", "spec_module_path": None}
        world = start("full", settings=defaults | settings)
        world.serve(ask(140))
        assert world.reset(connector="secondary_tiers" in settings, new_weights=False)
        return world.serve(ask(140))

    return hits


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [
        ({"block_size": 64, "cpu_bytes_to_use": 1_000_000}, 128),
        ({"blocks_per_chunk": 2, "eviction_policy": "arc", "offload_prompt_only": True}, 128),
        ({"store_threshold": 2, "max_tracker_size": 1000}, 0),
        ({"eviction_policy": "OldestFirst", "cache_policy_module_path": "acme_kv.policy"}, 136),
        ({"self_describing_kv_events": True, "access_mode": "readwrite"}, 136),
        ({"access_mode": "read"}, 0),
        ({"access_mode": "write"}, 0),
    ],
    ids=str,
)
def test_ram_alone_works(hits, logged, settings, tokens):
    assert hits(settings) == tokens
    assert not [line for line in logged if "no effect" in line]


def test_fs_tier_works_and_what_has_no_effect_is_logged(hits, logged, tmp_path):
    tier = {"type": "fs", "root_dir": str(tmp_path), "n_read_threads": 32, "n_write_threads": 16}
    tier |= {"enable_kv_events": True, "locality": "LOCAL", "backpressure": {"policy": "drop"}}
    idle = {"canonical_layout": True, "tier_poll_interval_s": 0, "backpressure": {}}
    idle |= {"store_trigger": "on_compute"}
    working = {"block_size": 16, "eviction_policy": "lru", "secondary_tiers": [tier]}
    working |= {"sync_load_budget_bytes": 1 << 20}
    assert hits(TIERING | idle | working) == 128
    in_tier = ["n_read_threads", "n_write_threads", "backpressure"]
    assert sorted(line.split()[0] for line in logged if "has no effect" in line) == sorted(
        [*idle, *(f"secondary_tiers[0].{key}" for key in in_tier)]
    )


@pytest.mark.slow
def test_obj_tier_works_with_its_own_credentials(hits, tmp_path, monkeypatch):
    with s3_server(tmp_path) as s3:
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not this one")
        store = {"bucket": s3["bucket"], "endpoint_override": s3["endpoint"].split("//")[1]}
        store |= {"access_key": S3_ENV["AWS_ACCESS_KEY_ID"], "region": "us-east-1"}
        store |= {"secret_key": S3_ENV["AWS_SECRET_ACCESS_KEY"], "backend_params": {}}
        tier = {"type": "obj", "store_config": store, "prefix": "kv", "io_threads": 4}
        tier |= {"client": "nixl-obj"}
        assert hits(TIERING | {"secondary_tiers": [tier]}) == 136


def ours(settings):
    named = {"kv_connector": "OffloadingConnector", "kv_connector_module_path": PACKAGE}
    return named | {"kv_role": "kv_both", "kv_connector_extra_config": settings}


def read_config(named, **cache):
    """As vLLM does first of all."""
    return VllmConfig(
        model_config=vllm_setup._base_config().model_config,
        cache_config=CacheConfig(**cache),
        kv_transfer_config=named and KVTransferConfig(**named),
    ).kv_transfer_config


def tiers(tier):
    return TIERING | {"secondary_tiers": [tier]}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spec_name": "FSOffloadingSpec", "root_dir": "/mnt/kv"}, '"type": "fs"'),
        *((TIERING | {key: 1}, fix) for key, fix in migration.REFUSED.items()),
        (tiers({"type": "p2p", "unbound_store_timeout_s": 180}), "docs/deploying.md"),
        (TIERING | {"store_trigger": "on_preemption"}, "'on_preemption' is not supported. Remove"),
        (tiers(OBJ | {"client": "nixl-azure-blob"}), "'nixl-azure-blob' is not supported. Only S3"),
        (tiers(OBJ | {"client": "nixl-infinia"}), "'nixl-infinia' is not supported"),
        (tiers({"type": "fs", "root_dir": "$KV_DIR"}), "$KV_DIR was not expanded"),
        ({"spec_name": "TieringOffloadingSpec"}, "cpu_bytes_to_use is required"),
        (tiers({"type": "kvcr"}), '"valkey" tier'),
        (tiers({"type": "example", "custom_param": 67}), "/dev/shm"),
        (
            tiers(OBJ | {"store_config": OBJ["store_config"] | {"backend_params": {"type": "x"}}}),
            "boto3's options",
        ),
        (
            TIERING | {"spec_module_path": "vllm.v1.kv_offload.tiering.spec"},
            "has to be ported",
        ),
        (
            TIERING
            | {"eviction_policy": "LRUCachePolicy"}
            | {"cache_policy_module_path": "vllm.v1.kv_offload.cpu.policies.lru"},
            "has to be ported",
        ),
        (
            tiers(
                {"type": "FileSystemTierManager"}
                | {"module_path": "vllm.v1.kv_offload.tiering.fs.manager"}
            ),
            "has to be ported",
        ),
    ],
)
def test_refused_before_the_model_loads_with_what_to_use_instead(settings, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_config(ours(settings))


@pytest.mark.parametrize("is_nested", [False, True])
def test_typo_stops_vllm_while_it_reads_its_config(is_nested):
    """Without CUDA graphs too, as with --enforce-eager."""
    named = ours(TIERING | {"store_treshold": 2})
    outer = {"kv_connector": "MultiConnector", "kv_connector_extra_config": {"connectors": [named]}}
    with pytest.raises(ValueError, match="Did you mean 'store_threshold'"):
        read_config(outer | {"kv_role": "kv_both"} if is_nested else named)


@pytest.mark.parametrize(("given", "claim"), [({}, True), ({"canonical_kv": False}, False)])
def test_canonical_kv_is_what_vllm_is_told(given, claim):
    config = read_config(ours(TIERING | given))
    assert KVOffloadConnector.only_restores_canonical_kv(config) is claim


@pytest.mark.parametrize(
    ("named", "is_ours"),
    [
        (None, False),
        ({"kv_connector": "KVOffloadConnector", "kv_role": "kv_both"}, False),
        ({"kv_connector_module_path": PACKAGE}, True),
        (ours({}), True),
    ],
)
def test_kv_offloading_size_selects_ours_only_with_the_module_path(named, is_ours):
    config = read_config(named, kv_offloading_size=0.5)
    assert (KVConnectorFactory.get_connector_class(config) is KVOffloadConnector) == is_ours
    assert Settings.parse(config.kv_connector_extra_config).cpu_bytes_to_use == 1 << 29


def test_the_page_names_all_that_has_no_effect_or_is_refused():
    tables = (table for name, table in vars(migration).items() if name.startswith(("NO", "REF")))
    names = [key if isinstance(key, str) else key[1] for table in tables for key in table]
    assert [name for name in names if f"`{name}`" not in PAGE] == []
