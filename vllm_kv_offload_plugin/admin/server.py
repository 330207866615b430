"""Talks to a running `vllm serve`."""

import json
import os
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from ..errors import UsageError

_LARGEST_REPLY = 64 << 20
_EXAMPLE = "Give the address of vllm serve, as in http://127.0.0.1:8000."


class RefusedError(UsageError):
    """The server has answered, with an error."""


class Server:
    def __init__(self, address: str) -> None:
        """It may be the `base_url` of an OpenAI client, or the address of the metrics."""
        address = address.strip() if "://" in address else f"http://{address.strip()}"
        if "@" in address:
            raise UsageError("Leave the password out of the address, and set VLLM_API_KEY.")
        try:
            parts = urlsplit(address)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid:
            raise UsageError(f"{address!r:.80} is not an address. {_EXAMPLE}")
        self.url = address.rstrip("/").removesuffix("/metrics").removesuffix("/v1")

    def text(
        self, path: str, body: object = None, timeout_s: float = 10, rank: int | None = None
    ) -> str:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        if rank is not None:
            request.add_header("X-data-parallel-rank", str(rank))
        if key := os.environ.get("VLLM_API_KEY"):
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urlopen(request, timeout=timeout_s) as reply:
                content: bytes = reply.read(_LARGEST_REPLY + 1)
        except HTTPError as error:
            if error.code == 401:
                raise UsageError(f"{self.url} wants a key. Set VLLM_API_KEY to it.") from None
            said = error.read(400).decode(errors="replace")
            raise RefusedError(f"{self.url}{path} answered {error.code}: {said!r}") from None
        except (OSError, HTTPException, ValueError) as error:
            cause = getattr(error, "reason", type(error).__name__)
            raise UsageError(f"{self.url} does not answer: {cause}. {_EXAMPLE}") from None
        if len(content) > _LARGEST_REPLY:
            raise UsageError(f"{self.url}{path} sent more than 64 MiB. {_EXAMPLE}")
        return content.decode(errors="replace")

    def complete(
        self, body: dict[str, Any], timeout_s: float, rank: int | None = None
    ) -> dict[str, Any]:
        """Have it compute a prompt or a chat, and one token. `rank` chooses a replica."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        try:
            reply = json.loads(self.text(path, body | {"max_tokens": 1}, timeout_s, rank))
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            raise UsageError(f"{self.url}{path} did not answer as vLLM does. {_EXAMPLE}")
        return reply
