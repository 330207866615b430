"""The arguments that `ls`, `verify` and `prune` share."""

import argparse
from collections.abc import Callable
from typing import TypeVar

from ..admin import targets
from ..admin.inventory import Inventory
from ..errors import UsageError
from .console import note, progress

T = TypeVar("T")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tier", help=targets.HELP)
    parser.add_argument("--model", help="only this model: an id from ls, or its whole name")


def for_each(
    options: argparse.Namespace, action: Callable[[Inventory], T], *, deletes: bool = False
) -> list[T]:
    """Tiers are opened read-only, so that opening one creates and evicts nothing."""
    if options.model == "":
        raise UsageError("--model is empty. Give an id or a name from `kv-offload ls`.")
    results, found_model = [], not options.model
    for target in targets.tiers_of(options.tier, access_mode="read"):
        if deletes and not target.may_write:
            note(f"Tier {target.name} is read-only, and is left alone.")
            continue
        with target.opened() as tier:
            listings = progress(tier.scan(), desc=f"Listing {target.name}", unit=" records")
            found = Inventory.of(target, listings)
            if options.model:
                found = found.called(options.model)
                found_model |= bool(found.records)
            elif deletes and (ours := found.surely_ours()).records.keys() != found.records.keys():
                note("Objects of no known model are left alone, without --model.")
                found = ours
            results.append(action(found))
    if not found_model:
        raise UsageError(f"No model is called {options.model!r}. `kv-offload ls` shows the names.")
    return results
