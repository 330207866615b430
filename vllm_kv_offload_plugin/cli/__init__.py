"""The `kv-offload` command. It imports neither torch nor vLLM, so that it starts at once."""

import argparse
import sys
from collections.abc import Sequence

from . import plan
from .errors import UsageError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="kv-offload", description="Tools for vLLM KV offloading.")
    plan.add_parser(parser.add_subparsers(required=True, metavar="COMMAND"))
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except UsageError as error:
        print(f"kv-offload: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
