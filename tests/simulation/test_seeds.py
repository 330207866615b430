from collections import Counter

import pytest

from vllm_kv_offload_plugin.vllm import compat

from .mutants import MUTANTS, catching_seed
from .probes import RARE_PATHS
from .regressions import REGRESSIONS
from .run import run_seed
from .set_order import sets_ordered

# The last few reach paths that only one seed in several hundred does.
CI_SEEDS = [*range(700), 712, 760]


def run(seed):
    try:
        return run_seed(seed)
    except Exception as error:
        error.add_note(f"Replay it: python -m tests.simulation --replay {seed}")
        raise


@pytest.mark.slow
@pytest.mark.parametrize("seed", REGRESSIONS)
def test_seed_that_once_failed(seed):
    with sets_ordered(oldest_first=True):
        reached = run(seed)
    with sets_ordered(oldest_first=False):
        assert run(seed) == reached, "a seed must fix the whole run"


@pytest.mark.slow
@pytest.mark.skipif(compat.RELEASE == "0.35", reason="the next test has them")
def test_first_seeds_pass():
    assert sum(map(run, range(250)), Counter())["hit equal to the reference's"]


@pytest.mark.slow
@pytest.mark.skipif(compat.RELEASE != "0.35", reason="the seeds were chosen on 0.35")
def test_fixed_share_of_seeds_passes_and_reaches_every_rare_path():
    reached = sum(map(run, CI_SEEDS), Counter())
    assert [path for path in RARE_PATHS if not reached[path]] == []


@pytest.mark.slow
@pytest.mark.parametrize("protection", MUTANTS)
def test_simulator_fails_without(protection):
    assert catching_seed(protection) is not None
