"""The `kv-offload` command. It imports only what the chosen subcommand needs, to start at once."""

import argparse
import io
import shlex
import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.metadata import distributions
from itertools import pairwise
from pathlib import Path

from ..errors import UsageError

# Each is a module with `EXAMPLES`, `add_arguments` and `run`.
_COMMANDS = {
    "check": "validate a configuration, try its tiers, and print the flag for vllm serve",
    "status": "say what a running server saves, and what would gain the most",
    "warm": "send a file of prompts to a server, so that their KV is stored",
    "pins": "list, add and release the prefixes that a server always keeps",
    "erase": "remove all that a tenant or a cache_salt has stored",
    "ls": "show what a tier holds for each model",
    "verify": "read every record of a tier, and check it",
    "prune": "trim a tier by size, age or model",
    "plan": "replay a trace, and show which hit ratio a size of RAM and disk would give",
    "monitoring": "write a Prometheus config, alert rules and a Grafana dashboard to a folder",
    "bench": "measure copies and tiers on this hardware",
}
_EXAMPLES = """examples:
  kv-offload check '{"cpu_bytes_to_use": "64GiB"}'
  kv-offload ls /mnt/kv
  kv-offload prune --help
"""


def _versions() -> str:
    from ..storage.format.versions import VERSIONS

    def installed(package: str) -> str:
        return next((found.version for found in distributions(name=package)), "is not installed")

    return (
        f"vllm-kv-offload-plugin {installed('vllm-kv-offload-plugin')}\n"
        f"vLLM {installed('vllm')}\n"
        f"Stored formats: reads versions 1 to {VERSIONS[-1]}, and writes version {VERSIONS[-1]}"
    )


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    for start, (program, verb) in enumerate(pairwise(arguments)):
        if (
            arguments[0] == "check"
            and Path(program).name == "vllm"
            and verb in ("serve", "run-batch")
        ):
            # All that follows is vLLM's, so it must not be read as our own options.
            arguments[start:] = [shlex.join(["vllm", *arguments[start + 1 :]])]
            break
    as_written = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(
        prog="kv-offload",
        description="Tools for vLLM KV offloading.",
        epilog=_EXAMPLES,
        formatter_class=as_written,
    )
    parser.add_argument(
        "--version",
        action="version",
        version=_versions() if "--version" in arguments else "",
        help="show this plugin's and vLLM's versions, and the formats that it reads",
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, formatter_class=as_written)
        if name in arguments[:1]:
            module = import_module(f".{name}", __name__)
            command.description = f"{summary[0].upper()}{summary[1:]}."
            command.epilog = f"examples:{module.EXAMPLES}"
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print only JSON")
            command.set_defaults(run=module.run)
    options = parser.parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model's name may not fit the locale.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options.run(options)
    except UsageError as error:
        print(f"kv-offload: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
