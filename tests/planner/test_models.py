"""The planner's sizes are those that vLLM allocates."""

import json
from contextlib import closing

import pytest

from vllm_kv_offload_plugin.admin.bench import TYPICAL_MODELS
from vllm_kv_offload_plugin.cli import bench, main
from vllm_kv_offload_plugin.errors import UsageError
from vllm_kv_offload_plugin.planner.ask_vllm import Vllm

from ..layouts.cases import RECIPES, RELEASE
from ..layouts.configs import CONFIGS
from ..layouts.fixture import CASES
from .test_plan import TEXT

pytestmark = pytest.mark.slow

KIB = 1 << 10
RECORDED = [c for c in CASES if c.specs_from == f"vLLM {RELEASE}" and not RECIPES[c.name].backend]
# Those that ask for a layout have their own pages.
RECORDED = [case for case in RECORDED if not RECIPES[case.name].layout]


@pytest.fixture(scope="module")
def vllm():
    with closing(Vllm()) as running:
        yield running


def without(model, *names):
    return {name: value for name, value in CONFIGS[model].items() if name not in names}


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case.name)
def test_every_group_of_the_recorded_layouts(vllm, case):
    recipe = RECIPES[case.name]
    arguments = {"kv_cache_dtype": recipe.kv_dtype, "block_size": recipe.block_size}
    arguments |= {"tensor_parallel_size": recipe.tp, "max_model_len": 32768}
    sizes = vllm.sizes_of(CONFIGS[case.model], arguments)
    groups = [group for group in case.groups if group.is_cacheable]
    on_one_rank = [sum(t.layers * t.page_bytes for t in group.tensors) for group in groups]
    pools = sizes.block_bytes[0] // on_one_rank[0]
    assert recipe.tp % pools == 0
    assert list(sizes.block_bytes) == [pools * size for size in on_one_rank]
    assert [g.block_tokens for g in sizes.layout.groups] == [g.block_tokens for g in groups]


@pytest.mark.parametrize(
    ("model", "arguments", "token_bytes"),
    [
        ("llama-3.1-8b", {}, 128 * KIB),
        ("llama-3.1-8b", {"kv_cache_dtype": "fp8"}, 64 * KIB),
        ("llama-3.1-8b", {"tensor_parallel_size": 4}, 128 * KIB),
        ("llama-3.3-70b", {"tensor_parallel_size": 16}, 640 * KIB),  # Each head is held twice.
        ("deepseek-v3", {"tensor_parallel_size": 8}, 61 * 576 * 2),
        ("deepseek-v4", {}, 3915),
    ],
)
def test_bytes_of_a_token_over_all_ranks(vllm, model, arguments, token_bytes):
    assert vllm.sizes_of(without(model, "architectures"), arguments).token_bytes == token_bytes


@pytest.mark.parametrize("name", ["Llama-3.1-8B", "DeepSeek-V3"])
def test_bench_has_the_pages_that_vllm_plans(vllm, name):
    pages, block_tokens = vllm.pages_of(CONFIGS[name.lower()], {"block_size": 64})
    assert [(layers, size * 16 // block_tokens) for layers, size in pages] == TYPICAL_MODELS[name]


def test_bench_measures_one_rank_of_a_model(vllm, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(bench, "Vllm", lambda: vllm)
    monkeypatch.setattr(vllm, "close", lambda: None)
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["llama-3.1-8b"]))
    model = ["--model", str(tmp_path), "--tp", "2", "--kv-dtype", "fp8", "--block-tokens", "32"]
    assert main(["bench", *model, "--no-copies", "--tier", str(tmp_path), "--size", "4MiB"]) == 0
    assert "A block is 32 layers of 32 KiB." in capsys.readouterr().err


def test_kda_models_need_no_driver(vllm):
    """With a bound on its gate, vLLM picks a kernel whose library links to the driver."""
    kimi = CONFIGS["kimi-linear-48b"]
    bounded = {"linear_attn_config": kimi["linear_attn_config"] | {"gate_lower_bound": -5.0}}
    bounded |= {"attn_res_block_size": 4, "hidden_act": "situ", "activation_situ_beta": 4.0}
    bounded |= {"num_experts": 8, "num_experts_per_token": 2, "moe_intermediate_size": 512}
    bounded |= {"routed_expert_hidden_size": 1024, "q_lora_rank": 1536, "num_shared_experts": 1}
    k3 = {"architectures": ["KimiK3ForConditionalGeneration"], "text_config": kimi | bounded}
    assert vllm.sizes_of(k3, {}).token_bytes == 7 * 576 * 2
    text = {"model_type": "glm5_next_text", "dtype": "bfloat16", "num_hidden_layers": 8}
    text |= {"n_routed_experts": 8, "max_position_embeddings": 32768, "mhc": True}
    text |= {"mla_use_nope": True, "indexer_rope_interleave": True, "num_nextn_predict_layers": 0}
    text |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    glm = {"architectures": ["Glm5NextForConditionalGeneration"], "text_config": text}
    # Two layers have a latent of 512 values, and an index of 132 bytes for every 16 tokens.
    assert vllm.sizes_of(glm, {}).token_bytes == round(2 * (512 * 2 + 132 / 16))


def test_layers_without_attention_take_nothing(vllm):
    own = {"model_type": "nemotron-nas", "num_key_value_heads": None, "auto_map": {"A": "b.C"}}
    fields = without("nemotron-super-49b", "architectures") | own
    assert vllm.sizes_of(fields, {}).token_bytes == 196 * KIB


def test_state_is_float32_in_a_quantized_model_with_a_vision_tower(vllm):
    fields = {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "text_config": without("qwen3.5-27b", "architectures", "num_hidden_layers"),
        "vision_config": {},
        "quantization_config": {"quant_method": "compressed-tensors", "kv_cache_scheme": {}},
    }
    sizes = vllm.sizes_of(fields, {})
    assert sizes.token_bytes == 32 * KIB
    assert "146.8 MiB without vLLM's padding" in sizes.describe()


@pytest.mark.parametrize(
    "fields", [{}, {"model_type": "unheard-of"}, {"architectures": ["Unheard"]}]
)
def test_unknown_model_is_refused(vllm, fields):
    with pytest.raises(UsageError, match="vLLM can't plan this model"):
        vllm.sizes_of(without("llama-3.1-8b", "model_type", "architectures") | fields, {})


def test_planner_gives_the_same_from_the_model_and_by_hand(tmp_path, capsys):
    def plan(*arguments):
        assert main(["plan", str(tmp_path / "trace"), "--ram", "2GiB", *arguments]) == 0
        return capsys.readouterr().out

    (tmp_path / "trace").write_text(TEXT)
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["gemma-3n-e4b"]), "utf-8-sig")
    asked = plan("--model", str(tmp_path), "--kv-cache-dtype", "fp8", "--tp", "2")
    assert "A token takes 4 KiB, and a resume point up to 8 MiB." in asked
    assert plan("--token-bytes", "4KiB", "--resume-point-bytes", "8MiB") == asked
