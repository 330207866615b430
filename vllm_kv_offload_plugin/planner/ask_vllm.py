"""Asks the installed vLLM, in a process of its own: importing it is slow, loud and for good."""

import json
import subprocess
import sys
from dataclasses import replace
from typing import Any

from ..cache.sizes import KVSizes
from ..errors import UsageError

_MODULE = "vllm_kv_offload_plugin.vllm.dry_run"
_LONGEST_REASON = 600
_NO_PLAN = "vLLM can't plan this model's KV cache without starting it"


class Vllm:
    """Starts with the first question."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def read_command(self, words: list[str]) -> dict[str, Any]:
        return dict(self._ask("vLLM refuses these arguments", words=words))

    def sizes_of(self, fields: dict[str, Any], arguments: dict[str, Any]) -> KVSizes:
        """`fields` are those of config.json. `arguments` are for `EngineArgs`, unless None."""
        plan = self._ask(_NO_PLAN, fields=fields, arguments=arguments)
        return replace(KVSizes.from_json(plan["groups"]), state_padding=plan["state_padding"])

    def pages_of(
        self, fields: dict[str, Any], arguments: dict[str, Any]
    ) -> tuple[list[tuple[int, int]], int]:
        """How many layers of one rank have pages of how many bytes, and the tokens in the first."""
        plan = self._ask(_NO_PLAN, fields=fields, arguments=arguments)
        return plan["pages"], plan["groups"][0]["block_tokens"]

    def _ask(self, failure: str, **question: Any) -> Any:
        if self._process is None:
            print("Loading vLLM, which takes a while...", file=sys.stderr)
            pipe, command = subprocess.PIPE, [sys.executable, "-P", "-m", _MODULE]
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True
            )
        assert self._process.stdin and self._process.stdout
        print(json.dumps(question), file=self._process.stdin, flush=True)
        reply = json.loads(self._process.stdout.readline() or '{"error": "its process ended"}')
        if "error" in reply:
            reason = " ".join(reply["error"].split())[:_LONGEST_REASON].rstrip(".")
            raise UsageError(f"{failure}: {''.join(filter(str.isprintable, reason))}.")
        return reply["answer"]

    def close(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()
