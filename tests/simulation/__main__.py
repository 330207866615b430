"""`python -m tests.simulation`: runs many seeds, replays one, or takes protections out."""

import argparse
import gc
import logging
import multiprocessing
import os
import random
import sys
import time
import traceback
from collections import Counter

from .. import conftest  # noqa: F401  It selects the CPU platform.

# isort: split
from .probes import RARE_PATHS
from .run import run_seed, scenario_of


def _try_seed(seed):
    try:
        return seed, run_seed(seed), None
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return seed, Counter(), f"{error!r} at {os.path.relpath(place.filename)}:{place.lineno}"


def soak(seeds, jobs):
    reached, first, failures, started = Counter(), {}, 0, time.monotonic()
    _try_seed(0)  # Builds what all seeds share, before the fork.
    gc.freeze()
    with multiprocessing.get_context("fork").Pool(jobs) as pool:
        for done, (seed, paths, failure) in enumerate(pool.imap(_try_seed, seeds, 20), 1):
            reached.update((+paths).keys())
            first = dict.fromkeys(+paths, seed) | first
            if failure:
                failures += 1
                print(f"seed {seed}: {failure}", flush=True)
            if done % 1000 == 0:
                print(f"{done} seeds, {time.monotonic() - started:.0f} s", flush=True)
    print("Seeds that reached each rare path, and the first of them:")
    for path in sorted(RARE_PATHS):
        print(f"{reached[path]:8}{first.get(path, ''):8}  {path}")
    print(f"{len(seeds) - failures} passed, {failures} failed, {time.monotonic() - started:.0f} s")
    return not failures and all(reached[path] for path in RARE_PATHS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20_000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one seed, with its logs")
    parser.add_argument("--mutants", action="store_true", help="take each protection out in turn")
    args = parser.parse_args()
    if args.replay is not None:
        print(scenario_of(args.replay, random.Random(args.replay)))
        print(dict(run_seed(args.replay)))
        return True
    logging.disable(logging.WARNING)
    if args.mutants:
        from .mutants import report

        return report()
    return soak(range(args.first, args.first + args.seeds), args.jobs)


if __name__ == "__main__":
    sys.exit(not main())
