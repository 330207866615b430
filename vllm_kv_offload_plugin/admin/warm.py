"""Reads a file of prompts, and has a server compute them, so that their KV is stored."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import UsageError
from .server import RefusedError, Server

_LARGEST_FILE = 1 << 30
# It may wait in a long queue.
_TIMEOUT_S = 1800
# Only the prompt's KV is wanted.
_OF_THE_ANSWER = {"max_completion_tokens", "min_tokens", "n", "stream", "stream_options"}
_FORM = (
    'Each line is a prompt in JSON, such as {"prompt": "..."} or {"messages": [...]}. For plain '
    "text with a prompt on each line, add --text."
)


class Prompt(NamedTuple):
    line: int
    body: dict[str, Any]


class Sent(NamedTuple):
    line: int
    tokens: int
    refusal: str | None = None


def read_text(source: str) -> str:
    try:
        with sys.stdin.buffer if source == "-" else Path(source).open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
        if len(data) > _LARGEST_FILE:
            raise UsageError(f"{source} is larger than 1 GiB. Split it.")
        return data.decode("utf-8-sig")
    except OSError as error:
        raise UsageError(f"{source} can't be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{source} is not text in UTF-8. Save it as that.") from None


def read_prompts(source: str, is_text: bool) -> list[Prompt]:
    """All of them, so that a bad line is found before anything is sent."""
    # Files that were joined have a byte-order mark at each seam.
    lines = [line.lstrip("\ufeff") for line in re.split(r"\r\n?|\n", read_text(source))]
    prompts = [
        Prompt(
            number, {"prompt": line} if is_text else request_of(line, f"{source}, line {number}")
        )
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not prompts:
        raise UsageError(f"{source} has no prompts. {_FORM}")
    return prompts


def request_of(text: str, where: str, form: str = _FORM) -> dict[str, Any]:
    try:
        row = json.loads(text)
    except (ValueError, RecursionError):
        raise UsageError(f"{where} is not JSON. {form}") from None
    body = row.get("body", row) if isinstance(row, dict) else None  # As in a batch file.
    if not isinstance(body, dict) or ("prompt" in body) == ("messages" in body):
        raise UsageError(f'{where} needs either "prompt" or "messages". {form}')
    return {key: value for key, value in body.items() if key not in _OF_THE_ANSWER}


def send(server: Server, prompts: Sequence[Prompt], at_once: int) -> Iterator[Sent]:
    """In order. It stops if the server does."""
    threads = ThreadPoolExecutor(at_once)
    try:
        yield from threads.map(partial(_send, server), prompts)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def _send(server: Server, prompt: Prompt) -> Sent:
    try:
        reply = server.complete(prompt.body, _TIMEOUT_S)
    except RefusedError as error:
        return Sent(prompt.line, 0, str(error))
    return Sent(prompt.line, (reply.get("usage") or {}).get("prompt_tokens", 0))
