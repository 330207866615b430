"""`kv-offload pins`: lists, adds and releases the prefixes that a server always keeps."""

import argparse
import json

from .. import commands
from ..admin.engines import Engines
from ..admin.warm import read_text, request_of
from ..errors import UsageError
from ..sizes import format_size
from .console import Columns, table

EXAMPLES = """
  kv-offload pins 127.0.0.1:8000
  kv-offload pins 127.0.0.1:8000 --add support-bot request.json
  kv-offload pins 127.0.0.1:8000 --add handbook handbook.txt --text
  kv-offload pins 127.0.0.1:8000 --release handbook
"""
_FORM = 'Give one request in JSON, with "prompt" or "messages". For plain text, add --text.'
_COLUMNS: Columns = {
    "name": ("Pin", lambda name: "".join(filter(str.isprintable, name))),
    "tokens": ("Tokens", "{:,}".format),
    "bytes": ("Size", format_size),
    "ram_tokens": ("In RAM", "{:,}".format),
    "fits": ("", lambda fits: "" if fits else "beyond max_pinned_bytes"),
}


def _name(text: str) -> str:
    if not (text.isprintable() and 0 < len(text) <= commands.LONGEST_NAME):
        raise UsageError(f"A pin's name is 1 to {commands.LONGEST_NAME} printable characters.")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("url", help="of vllm serve; VLLM_API_KEY is sent, if it is set")
    change = parser.add_mutually_exclusive_group().add_argument
    change("--add", nargs=2, metavar=("NAME", "FILE"), help="pin a request's prompt; - is stdin")
    change("--release", metavar="NAME")
    parser.add_argument("--text", action="store_true", help="the whole file is a plain prompt")


def run(options: argparse.Namespace) -> None:
    if options.add:
        name, source = options.add
        text = read_text(source)
        body = {"prompt": text} if options.text else request_of(text, source, _FORM)
        answers = Engines(options.url).ask(commands.Pin(_name(name)), body)
    elif options.release is not None:
        answers = Engines(options.url).ask(commands.Unpin(_name(options.release)))
    else:
        answers = Engines(options.url).ask(commands.ListPins())
    pins, budget = answers[0]["pins"], answers[0]["max_pinned_bytes"]
    if options.json:
        print(json.dumps(answers[0], indent=2))
        return
    used = sum(pin["bytes"] for pin in pins if pin["fits"])
    print(table(_COLUMNS, pins) or "No pins.")
    print(f"{format_size(used)} of {format_size(budget)} in use.")
