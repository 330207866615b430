"""What an operator is about to start, from JSON, vLLM's YAML, or a `vllm serve` command."""

import json
import os
import re
import shlex
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError
from ..planner.ask_vllm import Vllm
from .config_file import is_inline, parse_config, read_source

_COMMAND = re.compile(r"^[^#{\n]*?\bvllm\s+serve\s(.*)", re.MULTILINE)
_CONTINUATION = re.compile(r"\\\r?\n")
_YAML_KEY = re.compile(r"^kv[-_](transfer[-_]config|offloading[-_]size)\s*:", re.MULTILINE)
_MODEL_KEY = re.compile(rb"(^|[\r\n]|\xef\xbb\xbf)[\"']?model[\"']?\s*:")


class Launch(NamedTuple):
    config: dict[str, Any]
    """The `--kv-transfer-config` that the engine would end up with."""
    model: str | None
    arguments: dict[str, Any]
    """Those of vLLM's that shape the KV."""
    replicas: int


def read_launch(source: str, offloading_size: str | None, vllm: Vllm) -> Launch:
    """Plain JSON needs no vLLM. All else is read by vLLM's own parser."""
    more = ["--kv-offloading-size", offloading_size] if offloading_size else []
    if source.endswith((".yaml", ".yml")) and not _COMMAND.search(source):
        return _read_yaml(source, more, vllm)
    is_given = is_inline(source) or _COMMAND.search(_CONTINUATION.sub(" ", source))
    content = os.fsencode(source) if is_given else read_source(source)
    text = _CONTINUATION.sub(" ", content.decode("utf-8-sig", "replace"))
    if not is_inline(text):
        if command := _COMMAND.search(text):
            return Launch(**vllm.read_command([*_words(text[command.start(1) :]), *more]))
        if _YAML_KEY.search(text):
            with tempfile.TemporaryDirectory() as folder:  # vLLM goes by the file's name.
                (file := Path(folder, "config.yaml")).write_bytes(content)
                return read_launch(str(file), offloading_size, vllm)
    config = parse_config(source, content)
    if more:
        return Launch(**vllm.read_command(["--kv-transfer-config", json.dumps(config), *more]))
    return Launch(config, None, {}, 1)


def _read_yaml(file: str, more: list[str], vllm: Vllm) -> Launch:
    if not (content := read_source(file)).strip():
        raise UsageError(f"{file} is empty.")
    words = ["--config", os.path.expanduser(file), *more]  # noqa: PTH111  It never raises.
    if _MODEL_KEY.search(content):
        return Launch(**vllm.read_command(words))
    # The model is then on the command line, and vLLM's parser insists on one.
    return Launch(**vllm.read_command(["MODEL", *words]))._replace(model=None)


def _words(text: str) -> list[str]:
    """As a shell splits them, up to the end of the command."""
    ends = "\n;&|>"
    lexer = shlex.shlex(text, posix=True, punctuation_chars=ends)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    words = []
    try:
        for word in lexer:
            if word.startswith("#") or (word and not word.strip(ends)):
                break
            words.append(word)
    except ValueError as error:
        raise UsageError(f"The vllm serve command is incomplete: {str(error).lower()}.") from None
    return words
