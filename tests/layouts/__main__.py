"""Rewrites the fixture's lines for the installed vLLM, and keeps those for another release."""

import argparse
import gc
import json
from pathlib import Path

from .cases import RECIPES, RELEASE

# Not `fixture.PATH`: that module can't load lines whose fields are out of date.
FIXTURE = Path(__file__).with_name("layouts.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tests.layouts", description=__doc__)
    parser.add_argument("--output", type=Path, default=FIXTURE, help="default: the fixture")
    output = parser.parse_args().output

    # The collector would walk all of vLLM's modules again and again.
    gc.disable()
    from .record import record

    gc.freeze()
    lines = {json.loads(line)["name"]: line for line in FIXTURE.read_text().splitlines()}
    for name, recipe in RECIPES.items():
        if recipe.release == RELEASE:
            print(name, flush=True)
            lines[name] = record(recipe)
            gc.collect()
        elif name not in lines:
            print(f"{name} is missing: run this with vLLM {recipe.release} too")
    output.write_text("".join(f"{lines[name]}\n" for name in RECIPES if name in lines))


if __name__ == "__main__":
    main()
