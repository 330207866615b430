"""Sends the operator's commands to the engines behind a server."""

from typing import Any

from .. import commands
from ..errors import UsageError
from .server import Server
from .status import read_status

# A command takes effect at once, but its answer may wait in a long queue.
_TIMEOUT_S = 1800
_NO_PROMPT = {"prompt": [0]}


class Engines:
    """Each data-parallel replica has a cache of its own."""

    def __init__(self, address: str) -> None:
        self._server = Server(address)
        self.url = self._server.url
        commands.signed(commands.ListPins())  # So that a missing secret is found first.
        status = read_status(self._server)
        self._count, self.tiers = status.engines, list(status.tiers)

    def ask(
        self, command: commands.Command, body: dict[str, Any] = _NO_PROMPT
    ) -> list[dict[str, Any]]:
        """Each engine's answer. `body` is that of a completion or a chat."""
        given = body.get("kv_transfer_params")
        params = given if isinstance(given, dict) else {}
        params = params | {commands.PARAMETER: commands.signed(command)}
        body = body | {"kv_transfer_params": params}
        ranks = range(self._count) if self._count > 1 else [None]
        return [self._answer(self._server.complete(body, _TIMEOUT_S, rank)) for rank in ranks]

    def _answer(self, response: dict[str, Any]) -> dict[str, Any]:
        params = response.get("kv_transfer_params")
        answer = params.get(commands.PARAMETER) if isinstance(params, dict) else None
        if not isinstance(answer, dict):
            raise UsageError(
                f"{self.url} has ignored the command. Give the address of vllm serve itself, "
                "and check that its log has the line `KV offloading:`."
            )
        if "error" in answer:
            said = "".join(filter(str.isprintable, str(answer["error"])))
            raise UsageError(f"{self.url}: {said}")
        return answer
