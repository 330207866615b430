"""What the commands that look after a tier share."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from ..admin import targets
from ..admin.inventory import Inventory, batches
from ..errors import UsageError
from ..storage.tier import Listing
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
    results = []
    for target in targets.tiers_of(options.tier, access_mode="read"):
        if deletes and not target.may_write:
            note(f"Tier {target.name} is read-only, and is left alone.")
        else:
            results.append(inspect(target, partial(_on_chosen, options.model, action, deletes)))
    if options.model and not any(has_records for _, has_records in results):
        raise UsageError(f"No model is called {options.model!r}. `kv-offload ls` shows the names.")
    return [result for result, _ in results]


def _on_chosen(
    model: str | None, action: Callable[[Inventory], T], deletes: bool, found: Inventory
) -> tuple[T, bool]:
    if model:
        found = found.called(model)
    elif deletes and (ours := found.surely_ours()).records.keys() != found.records.keys():
        note("Objects of no known model are left alone, without --model.")
        found = ours
    return action(found), bool(found.records)


def inspect(target: targets.Target, action: Callable[[Inventory], T]) -> T:
    with target.opened() as tier:
        listings = progress(tier.scan(), desc=f"Listing {target.name}", unit=" records")
        return action(Inventory.of(target, listings))


def delete(found: Inventory, victims: Sequence[Listing]) -> None:
    for batch in progress(batches(victims), desc="Deleting", unit=" batches"):
        found.tier.delete([listing.key for listing in batch])
