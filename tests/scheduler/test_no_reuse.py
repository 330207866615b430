"""Where vLLM would not reuse a prefix, neither do we. An operator's choice is not that."""

import copy
from types import SimpleNamespace

import pytest
from vllm.config import PoolerConfig
from vllm.model_executor.models.config import MODELS_CONFIG_MAP

from vllm_kv_offload_plugin.vllm import compat

from ..simulation import vllm_setup
from ..simulation.scripts import ask


@pytest.fixture
def config(mocker):
    """What the simulated engines of this test start from."""
    base = copy.deepcopy(vllm_setup._base_config())
    mocker.patch.object(vllm_setup, "_base_config", return_value=base)
    return base


def hits(start, **options):
    world = start("full", **options)
    return [world.serve(ask(50)) for _ in range(2)][1]


def test_operator_who_switches_the_devices_cache_off_still_gets_hits(start, config):
    assert hits(start, prefix_caching=False) == 48


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize(
    ("sequence", "tokens", "hit"),
    [("MEAN", "ALL", 0), ("CLS", "ALL", 0), ("LAST", "STEP", 0), ("LAST", "ALL", 48)],
)
def test_pooling(start, config, logged, prefix_caching, sequence, tokens, hit):
    pooler = PoolerConfig(seq_pooling_type=sequence, tok_pooling_type=tokens)
    config.model_config.pooler_config = pooler
    assert hits(start, prefix_caching=prefix_caching) == hit
    assert any("pooling needs every token" in line for line in logged) == (not hit)


@pytest.mark.skipif(compat.RELEASE == "0.34", reason="it marks the layers instead")
def test_model_with_non_causal_prefill(start, config, logged, mocker):
    (hook,) = {hook for name, hook in MODELS_CONFIG_MAP.items() if name.startswith("HrmText")}
    mocker.patch.dict(MODELS_CONFIG_MAP, LlamaForCausalLM=hook)
    world = start("full", prefix_caching=False)
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 0]
    assert "KV offloading is off: vLLM reuses no prefix for this model." in logged
    assert world.config.scheduler_config.enable_chunked_prefill, "the real config was changed"


def test_layers_with_non_causal_prefill(start, mocker):
    specs = compat.layer_specs
    marked = SimpleNamespace(non_causal=True)
    mocker.patch.object(compat, "layer_specs", lambda group: dict.fromkeys(specs(group), marked))
    assert hits(start, prefix_caching=False) == 0


@pytest.mark.parametrize(
    ("is_invariant", "backend", "hit"),
    [
        ("1", "FLASHINFER", 0),
        ("1", "TRITON_MLA", 0),
        ("1", "FLASH_ATTN", 48),
        ("0", "FLASHINFER", 48),
    ],
)
def test_batch_invariance(start, config, monkeypatch, is_invariant, backend, hit):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", is_invariant)
    layer = SimpleNamespace(attn_backend=SimpleNamespace(get_name=lambda: backend))
    config.compilation_config.static_forward_context["layer"] = layer
    assert hits(start, tp=2) == hit
