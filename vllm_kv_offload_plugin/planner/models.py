"""The sizes of a model's KV, from its config.json."""

import json
from pathlib import Path
from typing import Any

from ..cache.sizes import KVSizes
from ..errors import UsageError
from .ask_vllm import Vllm


def sizes_of(model: str, arguments: dict[str, Any], vllm: Vllm) -> KVSizes:
    """`arguments` are for vLLM's `EngineArgs`."""
    return vllm.sizes_of(load_config(model), arguments)


def load_config(model: str) -> dict[str, Any]:
    path = Path(model).expanduser()
    try:
        if path.is_dir():
            path /= "config.json"
        elif not path.exists():
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model, "config.json"))
        return dict(json.loads(path.read_bytes()))
    except Exception as error:  # The hub's client has many kinds.
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UsageError(
            f"No config.json can be read for the model {model}: {cause}. Give a folder, a "
            "config.json, or the name of a Hugging Face model."
        ) from None
