"""What `kv-offload` asks of a running engine. It travels in a request's `kv_transfer_params`.

Any client can send those, so a command is signed with a secret that only the operator has. The
secret itself is never sent, since vLLM may log a request.
"""

import hmac
import os
from typing import Annotated, Any

import msgspec

from .errors import UsageError

PARAMETER = "kv_offload_command"
SECRET_VARIABLE = "KV_OFFLOAD_ADMIN_KEY"
LONGEST_NAME = 64
_SHORTEST_SECRET = 16
_LONGEST_TEXT = 1024

_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=LONGEST_NAME)]


class Erase(msgspec.Struct, tag=True):
    name: bytes
    """An author with only a tenant, or only a salt."""
    bar_s: float
    """For so long, its new requests neither load nor store."""


class Pin(msgspec.Struct, tag=True):
    """The prompt of the request that carries it."""

    name: _Name


class Unpin(msgspec.Struct, tag=True):
    name: _Name


class ListPins(msgspec.Struct, tag=True):
    pass


Command = Erase | Pin | Unpin | ListPins


def _signature(text: str, where: str) -> str:
    secret = os.environ.get(SECRET_VARIABLE, "").strip()
    if len(secret) < _SHORTEST_SECRET:
        raise UsageError(
            f"{SECRET_VARIABLE} is not set {where}, or has under {_SHORTEST_SECRET} characters. "
            "Set it to the same secret for the server and for kv-offload. Make one with: "
            "openssl rand -hex 16"
        )
    return hmac.digest(os.fsencode(secret), text.encode(), "sha256").hex()


def signed(command: Command) -> str:
    text = msgspec.json.encode(command).decode()
    return f"{_signature(text, 'here')} {text}"


def verified(value: Any) -> Command:
    """Raises UsageError, whose message is for the sender."""
    is_text = isinstance(value, str) and len(value) <= _LONGEST_TEXT
    signature, _, text = (value if is_text else "").encode(errors="replace").decode().partition(" ")
    if not hmac.compare_digest(signature.encode(), _signature(text, "on the server").encode()):
        raise UsageError(f"The server has another {SECRET_VARIABLE}. Set the same one here.")
    try:
        command: Command = msgspec.json.decode(text, type=Command)
    except msgspec.DecodeError:
        raise UsageError("The server does not know this command. Use its own release.") from None
    return command
