"""`kv-offload warm`: sends a file of prompts to a server, so that later requests hit."""

import argparse
import json

from ..admin.server import Server
from ..admin.status import read_status
from ..admin.warm import read_prompts, send
from ..errors import UsageError
from .console import note, positive, progress, typed

EXAMPLES = """
  kv-offload warm 127.0.0.1:8000 requests.jsonl
  kv-offload warm 127.0.0.1:8000 --text prompts.txt
"""
_MOST_AT_ONCE, _REFUSALS_SHOWN = 256, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("url", help="of vllm serve; VLLM_API_KEY is sent, if it is set")
    add("file", help="a request's JSON on each line, or - for standard input")
    add("--text", action="store_true", help="each line is the plain text of a prompt")
    add("--concurrency", type=typed(positive), default=4, help="requests at once; default: 4")


def run(options: argparse.Namespace) -> None:
    if options.concurrency > _MOST_AT_ONCE:
        raise UsageError(f"--concurrency can be {_MOST_AT_ONCE} at most.")
    server, prompts = Server(options.url), read_prompts(options.file, options.text)
    before = read_status(server)  # It fails for a server that would store nothing.
    replies = send(server, prompts, options.concurrency)
    sent = list(progress(replies, total=len(prompts), unit=" prompts"))
    after, refused = read_status(server), [each for each in sent if each.refusal]
    result = {
        "prompts": len(sent) - len(refused),
        "tokens": sum(each.tokens for each in sent),
        "ram_tokens": after.ram_tokens,
        "dropped_stores": sum(tier.dropped_stores for tier in after.tiers.values())
        - sum(tier.dropped_stores for tier in before.tiers.values()),
        "refused_lines": [each.line for each in refused],
    }
    text = "Sent {prompts:,} prompts, of {tokens:,} tokens. RAM now holds {ram_tokens:,} tokens."
    if result["dropped_stores"]:
        text += " {dropped_stores:,} writes to tiers were dropped: try a lower --concurrency."
    print(json.dumps(result, indent=2) if options.json else text.format_map(result))
    for each in refused[:_REFUSALS_SHOWN]:
        note(f"Line {each.line}: {each.refusal}")
    if refused:
        raise UsageError(f"The server refused {len(refused):,} of the {len(sent):,} prompts.")
