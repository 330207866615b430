"""What an operator is about to start, from JSON, vLLM's YAML, or a `vllm` command."""

import json
import os
import re
import shlex
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

from ..errors import UsageError
from ..planner.ask_vllm import Vllm
from .config_file import is_inline, parse_config, read_source

_VLLM = r"vllm[ \t]+(?:serve|run-batch)\b"
_COMMENTS = r"(?:\s*+(?<!\S)#.*+)*+\s*+"
_QUOTED = r"""'(?:(?!\\\n)[^'])*+'|"(?:\\["\\]|[^"$`\\])*+\""""
_UNQUOTED = r"""\\\n|[^\n'"$`\\;&|<>()#~*]"""
# Only words and quotes, which a shell would pass on as they are.
_PLAIN_COMMAND = re.compile(rf"{_COMMENTS}({_VLLM}(?:{_QUOTED}|{_UNQUOTED})*+){_COMMENTS}")
_IN_CONTAINER = (
    "In it, put `kv-offload check` before `vllm serve`, and run that container. Or give the JSON "
    "of its --kv-transfer-config."
)
_IN_SCRIPT = "In it, put `kv-offload check` right before `vllm serve`, and run it."
_OTHER_FILES = {
    r"""^[ \t{]*+"?apiVersion"?:""": f"a Kubernetes manifest. {_IN_CONTAINER}",
    r"^services:": f"a Compose file. {_IN_CONTAINER}",
    r"^FROM \S": f"a Dockerfile. {_IN_CONTAINER}",
    r"^\[Service\]": f"a systemd unit. {_IN_SCRIPT}",
    rf"\A#!|\A(?!\s*+\{{)(?s:.*?)^[^#\n]*?\b{_VLLM}": (
        f"a shell script, or has a quote that is not closed. Only a shell can read it. {_IN_SCRIPT}"
    ),
}
_YAML_KEY = re.compile(r"^kv[-_](transfer[-_]config|offloading[-_]size)\s*:", re.MULTILINE)
_MODEL_KEY = re.compile(r"^[\"']?model[\"']?\s*:", re.MULTILINE)


class Launch(NamedTuple):
    config: dict[str, Any]
    """The `--kv-transfer-config` that the engine would end up with."""
    model: str | None
    arguments: dict[str, Any]
    """Those of vLLM's that the KV's size depends on."""
    replicas: int


def read_launch(source: str, offloading_size: str | None, vllm: Vllm) -> Launch:
    """Plain JSON needs no vLLM. All else is read by vLLM's own parser."""

    def parsed(*words: str) -> Launch:
        more = ["--kv-offloading-size", offloading_size] if offloading_size else []
        return Launch(**vllm.read_command([*words, *more]))

    is_given = is_inline(source) or re.search(_VLLM, source)
    content = os.fsencode(source) if is_given else read_source(source)
    text = re.sub(r"\r\n?", "\n", content.decode("utf-8-sig", "replace"))
    name = "That" if is_given or source == "-" else source
    if not text.strip():
        raise UsageError(f"{name} is empty.")
    if command := _PLAIN_COMMAND.fullmatch(text):
        return parsed(*shlex.split(command[1].replace("\\\n", ""))[1:])
    for pattern, what in _OTHER_FILES.items():
        if re.search(pattern, text, re.MULTILINE):
            raise UsageError(f"{name} is {what}")
    if source.endswith((".yaml", ".yml")) or _YAML_KEY.search(text):
        # Without a model in the file, it is on the command line. vLLM's parser insists on one.
        model = [] if _MODEL_KEY.search(text) else ["MODEL"]
        with NamedTemporaryFile(suffix=".yaml", buffering=0) as file:  # vLLM goes by the name.
            file.write(content)
            try:
                launch = parsed("serve", *model, "--config", file.name)
            except UsageError as error:
                raise UsageError(str(error).replace(file.name, source)) from None
        return launch._replace(model=None) if model else launch
    config = parse_config(source, content)
    if offloading_size:
        return parsed("serve", "--kv-transfer-config", json.dumps(config))
    return Launch(config, None, {}, 1)
