"""Write small random-weight models, one for each kind of KV cache: `python -m ... DIR`.

Large initial weights make the output depend strongly on every cached token.
"""

import sys
from pathlib import Path

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

SHAPE = dict(  # noqa: C408
    vocab_size=2048, hidden_size=128, intermediate_size=256, num_hidden_layers=4,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=131072,
    initializer_range=0.2, tie_word_embeddings=False,
    bos_token_id=1, eos_token_id=2, pad_token_id=0,
)  # fmt: skip

CONFIGS = {
    "full": hf.LlamaConfig(**SHAPE),
    "swa": hf.Qwen2Config(
        **SHAPE, use_sliding_window=True, sliding_window=96,
        layer_types=["sliding_attention"] * 3 + ["full_attention"],
    ),
    "mamba": hf.GraniteMoeHybridConfig(
        **SHAPE, layer_types=["mamba"] * 3 + ["attention"], position_embedding_type="nope",
        num_local_experts=0, num_experts_per_tok=0, shared_intermediate_size=256,
        mamba_n_heads=8, mamba_d_head=32, mamba_d_state=16, mamba_chunk_size=32,
    ),
    # vLLM's CPU backend takes only DeepSeek's own latent size. No layer has experts.
    "mla": hf.DeepseekV3Config(
        **SHAPE | {"num_key_value_heads": 4}, kv_lora_rank=512, qk_rope_head_dim=64,
        q_lora_rank=64, qk_nope_head_dim=32, v_head_dim=32, first_k_dense_replace=4,
    ),
    "moe": hf.MixtralConfig(**SHAPE, num_local_experts=4, num_experts_per_tok=2),
    "local": hf.Llama4TextConfig(
        **SHAPE, attention_chunk_size=160, no_rope_layers=[1, 1, 1, 0], head_dim=32,
        intermediate_size_mlp=256, interleave_moe_layer_step=0, moe_layers=[],
        num_local_experts=0, architectures=["Llama4ForCausalLM"],
    ),
}  # fmt: skip


def word_tokenizer(**options) -> hf.PreTrainedTokenizerFast:
    """For where vLLM insists on a tokenizer. Token 7 is the word `w7`."""
    words = {f"w{n}": n for n in range(SHAPE["vocab_size"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **options)


def write_models(folder: Path) -> None:
    for name, config in CONFIGS.items():
        torch.manual_seed(0)
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name)


if __name__ == "__main__":
    write_models(Path(sys.argv[1]))
