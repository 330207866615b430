from collections import Counter

import pytest

from .mutants import MUTANTS, catching_seed
from .probes import RARE_PATHS
from .run import run_seed

# Every seed that has ever failed, whether the fault was the connector's or the simulator's.
REGRESSIONS = [
    14, 19, 30, 81, 129, 139, 195, 220, 247, 340, 378, 410, 656, 889, 937, 1177, 1330, 1716,
    1740, 1747, 1857, 1972, 2253, 2576, 2628, 2680, 3863, 5236, 5612, 6249, 6471, 9513, 12264,
    14911, 14969, 16153, 16276, 17238, 18359, 18836,
]  # fmt: skip
# The last few starve a request, which only one seed in three hundred does.
CI_SEEDS = [*range(700), 843, 957, 1090, 1096, 1337]


def run(seed):
    try:
        return run_seed(seed)
    except Exception as error:
        error.add_note(f"Replay it: python -m tests.simulation --replay {seed}")
        raise


@pytest.mark.slow
@pytest.mark.parametrize("seed", REGRESSIONS)
def test_seed_that_once_failed(seed):
    assert run(seed) == run(seed), "a seed must fix the whole run"


@pytest.mark.slow
def test_fixed_share_of_seeds_passes_and_reaches_every_rare_path():
    reached = sum(map(run, CI_SEEDS), Counter())
    assert [path for path in RARE_PATHS if not reached[path]] == []


@pytest.mark.slow
@pytest.mark.parametrize("protection", MUTANTS)
def test_simulator_fails_without(protection):
    assert catching_seed(protection) is not None
