"""Finds a model's config.json."""

import json
from pathlib import Path
from typing import Any

from ..errors import UsageError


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
