"""`python -m benchmarks [NAME...]`: runs all benchmarks, or the named ones."""

import argparse
import json
import tempfile
from importlib import import_module
from pathlib import Path

from .engines import use_cpu_platform
from .report import RESULTS

NAMES = (
    "hooks",
    "long_queue",
    "growth",
    "no_hits",
    "pieces",
    "copies",
    "serving",
    "overload",
    "savings",
    "replicas",
    "start_up",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--json", type=Path, help="add all samples to this file")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"no benchmark is called {unknown.pop()}. Choose from: {', '.join(NAMES)}")
    use_cpu_platform()
    for name in options.names or NAMES:
        with tempfile.TemporaryDirectory() as folder:
            import_module(f".{name}", __package__).run(Path(folder))
        if options.json:
            earlier = json.loads(options.json.read_text()) if options.json.exists() else {}
            options.json.write_text(json.dumps(earlier | RESULTS))


if __name__ == "__main__":
    main()
