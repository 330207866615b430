"""The device's own prefix cache is off. These engines also try the other ways to plug in."""

import pytest

from .harness import engine, last_usable, prompt, transfer_config


def assert_everything_reloads(llm):
    for length in (383, 384, 385, 700, 1025):
        llm.assert_reloads(length, last_usable(length, 32))
    prompts = [prompt(385, f"short {n}") for n in range(6)]
    cold = [llm.ask(tokens, 1).tokens for tokens in prompts]
    llm.wipe_device()
    assert [llm.ask(tokens, 1) for tokens in prompts] == [(tokens, 384) for tokens in cold]


def test_sliding_window_by_module_path(models):
    config = transfer_config() | {
        "kv_connector": "OffloadingConnector",
        "kv_connector_module_path": "vllm_kv_offload_plugin",
    }
    with engine(models / "swa", config, enable_prefix_caching=False) as llm:
        assert_everything_reloads(llm)


@pytest.fixture
def vendor_package(tmp_path, monkeypatch):
    """An installed distribution whose entry point names a spec."""
    info = tmp_path / "vendor-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: vendor\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[vllm_kv_offload_plugin.specs]\nvendor = tests.engine.vendor_spec:VendorSpec\n"
    )
    monkeypatch.syspath_prepend(tmp_path)


def test_full_attention_with_a_spec_picked_by_name(models, vendor_package, tmp_path):
    journal = tmp_path / "journal"
    config = transfer_config(spec_name="vendor", spec_options={"journal": str(journal)})
    with engine(models / "full", config, enable_prefix_caching=False) as llm:
        assert_everything_reloads(llm)
    events = journal.read_text().split()
    assert events.count("load") == 1 + 11  # One is the proof at start.
    assert events.count("finished") == 22
