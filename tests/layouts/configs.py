"""The models' `config.json`, reconstructed from their published dimensions, not downloaded.

Only what shapes the KV cache is meant to be right. MLPs, experts and vocabularies are small.
"""


def _config(architecture, model_type, *, layers, hidden, heads, kv_heads, **fields):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 131072,
        "intermediate_size": 1024,
        "vocab_size": 1024,
        "bos_token_id": 1,
        "eos_token_id": 2,
    } | fields


def _every(nth, layers, others):
    return [others if (layer + 1) % nth else "full_attention" for layer in range(layers)]


def _gated_delta(layers, value_heads):
    return {
        "head_dim": 256,
        "layer_types": _every(4, layers, "linear_attention"),
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
    }


_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_DEEPSEEK_V3 = _MLA | {"q_lora_rank": 1536, "first_k_dense_replace": 61}
_INDEXER = {"index_head_dim": 128, "index_n_heads": 64}
_NEMOTRON_NANO = "M-M-M-MM-M-M-M*-M-M-M*-M-M-M-M*-M-M-M-M*-M-MM-M-M-M-M-M-"
_KIMI_FULL = [4, 8, 12, 16, 20, 24, 27]

# fmt: off
CONFIGS = {
    "llama-3.1-8b": _config(
        "LlamaForCausalLM", "llama", layers=32, hidden=4096, heads=32, kv_heads=8,
    ),
    "llama-3.3-70b": _config(
        "LlamaForCausalLM", "llama", layers=80, hidden=8192, heads=64, kv_heads=8,
    ),
    "llama-4-scout": _config(
        "Llama4ForCausalLM", "llama4_text", layers=48, hidden=5120, heads=40, kv_heads=8,
        head_dim=128, attention_chunk_size=8192, num_local_experts=2,
    ),
    "qwen3-32b": _config(
        "Qwen3ForCausalLM", "qwen3", layers=64, hidden=5120, heads=64, kv_heads=8, head_dim=128,
    ),
    "qwen3-next-80b": _config(
        "Qwen3NextForCausalLM", "qwen3_next", layers=48, hidden=2048, heads=16, kv_heads=2,
        **_gated_delta(48, value_heads=32), num_experts=4, num_experts_per_tok=1,
    ),
    "qwen3.5-27b": _config(
        "Qwen3_5ForCausalLM", "qwen3_5_text", layers=64, hidden=5120, heads=24, kv_heads=4,
        **_gated_delta(64, value_heads=48), mamba_ssm_dtype="float32",
    ),
    "gemma-3-27b": _config(
        "Gemma3ForCausalLM", "gemma3_text", layers=62, hidden=5376, heads=32, kv_heads=16,
        head_dim=128, sliding_window=1024, layer_types=_every(6, 62, "sliding_attention"),
    ),
    "gemma-3n-e4b": _config(
        "Gemma3nForCausalLM", "gemma3n_text", layers=35, hidden=2048, heads=8, kv_heads=2,
        head_dim=256, sliding_window=512, layer_types=_every(5, 35, "sliding_attention"),
        num_kv_shared_layers=15, activation_sparsity_pattern=[0.0] * 35,
    ),
    "gemma-4-31b": _config(
        "Gemma4ForCausalLM", "gemma4_text", layers=60, hidden=5376, heads=32, kv_heads=16,
        head_dim=256, sliding_window=1024, layer_types=_every(6, 60, "sliding_attention"),
        global_head_dim=512, num_global_key_value_heads=4, attention_k_eq_v=True,
        hidden_size_per_layer_input=0,
    ),
    "gpt-oss-120b": _config(
        "GptOssForCausalLM", "gpt_oss", layers=36, hidden=2880, heads=64, kv_heads=8,
        head_dim=64, sliding_window=128, layer_types=_every(2, 36, "sliding_attention"),
        num_local_experts=4,
    ),
    "deepseek-v3": _config(
        "DeepseekV3ForCausalLM", "deepseek_v3", layers=61, hidden=7168, heads=128, kv_heads=128,
        **_DEEPSEEK_V3,
    ),
    "deepseek-v3.2": _config(
        "DeepseekV32ForCausalLM", "deepseek_v32", layers=61, hidden=7168, heads=128, kv_heads=128,
        **_DEEPSEEK_V3, **_INDEXER, index_topk=2048,
    ),
    "deepseek-v4": _config(
        "DeepseekV4ForCausalLM", "deepseek_v4", layers=43, hidden=4096, heads=64, kv_heads=1,
        head_dim=512, sliding_window=128, compress_ratios=[0, 0, *[4, 128] * 20, 4, 0],
        **_INDEXER, index_topk=512, n_routed_experts=8,
    ),
    "kimi-linear-48b": _config(
        "KimiLinearForCausalLM", "kimi_linear", layers=27, hidden=2304, heads=32, kv_heads=32,
        **_MLA, mla_use_nope=True,
        linear_attn_config={
            "full_attn_layers": _KIMI_FULL,
            "kda_layers": [layer for layer in range(1, 28) if layer not in _KIMI_FULL],
            "head_dim": 128, "num_heads": 32, "short_conv_kernel_size": 4,
        },
    ),
    "nemotron-h-nano-9b": _config(
        "NemotronHForCausalLM", "nemotron_h", layers=56, hidden=4480, heads=40, kv_heads=8,
        head_dim=128, hybrid_override_pattern=_NEMOTRON_NANO, mamba_num_heads=128,
        mamba_head_dim=80, ssm_state_size=128, n_groups=8, conv_kernel=4,
    ),
    # The real model's 31 layers without attention are not all at the end.
    "nemotron-super-49b": _config(
        "DeciLMForCausalLM", "llama", layers=80, hidden=8192, heads=64, kv_heads=8,
        block_configs=[
            {"attention": {"no_op": layer >= 49, "n_heads_in_group": 8}, "ffn": {"no_op": True}}
            for layer in range(80)
        ],
    ),
    "jamba-mini": _config(
        "JambaForCausalLM", "jamba", layers=32, hidden=4096, heads=32, kv_heads=8,
        attn_layer_period=8, attn_layer_offset=4, mamba_d_state=16, mamba_d_conv=4, mamba_expand=2,
    ),
}
# fmt: on
