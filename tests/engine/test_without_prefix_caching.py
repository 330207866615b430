"""The device's own prefix cache is off. These engines also try the other ways to plug in."""

from .harness import LENGTHS, engine, last_usable, prompt, transfer_config


def assert_everything_reloads(llm):
    for length in LENGTHS:
        llm.assert_reloads(length, last_usable(length, 32))
    llm.assert_one_token_requests_lose_no_store()


def test_sliding_window_by_module_path(models):
    config = transfer_config() | {
        "kv_connector": "OffloadingConnector",
        "kv_connector_module_path": "vllm_kv_offload_plugin",
    }
    with engine(models / "swa", config, enable_prefix_caching=False) as llm:
        assert_everything_reloads(llm)


def test_full_attention_with_the_example_extensions(models, tmp_path):
    tier = {"type": "sqlite", "path": str(tmp_path / "kv.db")}
    config = transfer_config(
        spec_name="acme",
        eviction_policy="oldest_first",
        secondary_tiers=[tier],
        load_or_recompute=False,
    )
    with engine(models / "full", config, enable_prefix_caching=False) as llm:
        assert llm.llm.collective_rpc("handler_name") == ["AcmeHandler"]
        assert_everything_reloads(llm)
        llm.empty_ram()
        assert llm.ask(prompt(700, "reload")).cached == 672
