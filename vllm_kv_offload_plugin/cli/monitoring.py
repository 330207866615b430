"""`kv-offload monitoring`: hands out the dashboard and alert rules that fit this release."""

import argparse
import json
import shlex
from importlib.resources import files
from pathlib import Path

from .. import observe
from ..errors import UsageError

EXAMPLES = """
  kv-offload monitoring monitoring
"""
_NAMES = ("prometheus.yml", "alerts.yaml", "dashboard.json")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="made if it does not exist")


def run(options: argparse.Namespace) -> None:
    shipped = files(observe) / "monitoring"
    contents = {options.folder / name: (shipped / name).read_bytes() for name in _NAMES}
    try:
        _write(options.folder, contents)
    except OSError as error:
        raise UsageError(
            f"{error.filename or options.folder} can't be written: {error.strerror}. "
            "Give another folder."
        ) from None
    config, _, dashboard = paths = list(map(str, contents))
    if options.json:
        print(json.dumps({"files": paths}, indent=2))
    else:
        print(f"Run: prometheus --config.file {shlex.quote(config)}")
        print(f"In Grafana, add that Prometheus as a data source, and import {dashboard}.")


def _write(folder: Path, contents: dict[Path, bytes]) -> None:
    for path, content in contents.items():
        if path.exists() and path.read_bytes() != content:
            raise UsageError(
                f"{path} differs from this release's, so nothing was written. "
                "Move it away, or give another folder."
            )
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        path.write_bytes(content)
