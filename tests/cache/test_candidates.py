"""The shortlist of the hazard policy's candidates, while the accounts that pay keep changing."""

import random

import pytest

from vllm_kv_offload_plugin.cache.policies.candidates import Candidates
from vllm_kv_offload_plugin.cache.policies.survival import FEATURES, SurvivalModel
from vllm_kv_offload_plugin.cache.prefixes.tree import Run

from .driver import Driver

TRAITS = bytes(1 + FEATURES)


@pytest.mark.parametrize("accounts", [2, 30])
def test_lowest_is_that_of_a_full_search(accounts):
    rng, candidates, weights = random.Random(accounts), Candidates(SurvivalModel()), {}
    for _ in range(300):
        for _ in range(rng.randrange(12)):
            run = Run(None, 0, bytearray(), 0, account=rng.randrange(accounts))
            weights[run] = rng.random() + run.account  # So that one account fills the shortlist.
            candidates.put(run, TRAITS, 0.0, 1.0, weights[run])
        payers = rng.sample(range(accounts), rng.randint(0, accounts))
        expected = min((r for r in weights if r.account in payers), key=weights.get, default=None)
        victim, _ = candidates.lowest(payers, 1.0) or (None, None)
        assert victim is expected
        if victim and rng.random() < 0.8:
            candidates.discard(victim)
            del weights[victim]


def test_a_change_of_borrowers_does_not_search_all_candidates_again(mocker):
    driver = Driver(2000, policy="hazard", quotas={str(tenant): 5 for tenant in range(200)})
    searches = mocker.spy(Candidates, "_list_lowest")
    for number in range(1500):
        driver.ask([(number, n) for n in range(4)], tenant=str(number % 200), after_s=0.01)
    assert 0 < searches.call_count < 100
