"""Write a small random-weight LLaVA, and LoRA adapters for it."""

import json
import re
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import load, save_file

from torch_cpu_platform.tiny_models import CONFIGS, word_tokenizer

IMAGE_TOKEN = 0
IMAGE_TOKENS = 64
"""What one `IMAGE_TOKEN` in a prompt grows to."""
_TEXT = CONFIGS["local"]
_PIXELS, _PATCH, _RANK = 32, 4, 8


def write_vision_model(folder: Path) -> None:
    """Its language model has chunked local attention."""
    vision = hf.CLIPVisionConfig(
        hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2,
        image_size=_PIXELS, patch_size=_PATCH, hidden_act="relu",
    )  # fmt: skip
    config = hf.LlavaConfig(
        vision_config=vision, text_config=_TEXT, image_token_index=IMAGE_TOKEN,
        image_seq_length=IMAGE_TOKENS, tie_word_embeddings=False,
    )  # fmt: skip
    torch.manual_seed(0)
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    # Transformers leaves out a level of the vision tower's names that vLLM expects.
    file = folder / "model.safetensors"
    weights = {
        re.sub(r"^vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name): weight
        for name, weight in load(file.read_bytes()).items()
    }
    save_file(weights, file)
    hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": _PIXELS}, crop_size=_PIXELS),
        word_tokenizer(extra_special_tokens={"image_token": f"w{IMAGE_TOKEN}"}),
        patch_size=_PATCH,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    ).save_pretrained(folder)


def write_lora(folder: Path, seed: int) -> None:
    """It changes every layer's values, so another adapter's KV gives other tokens."""
    torch.manual_seed(seed)
    shapes = {
        "A": (_RANK, _TEXT.hidden_size),
        "B": (_TEXT.num_key_value_heads * _TEXT.head_dim, _RANK),
    }
    layers = "base_model.model.model.language_model.layers"
    weights = {
        f"{layers}.{layer}.self_attn.v_proj.lora_{half}.weight": 0.2 * torch.randn(shape)
        for layer in range(_TEXT.num_hidden_layers)
        for half, shape in shapes.items()
    }
    folder.mkdir(parents=True)
    save_file(weights, folder / "adapter_model.safetensors")
    config = {"r": _RANK, "lora_alpha": _RANK, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
