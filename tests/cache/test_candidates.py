"""The search among the hazard policy's candidates, while their values and the payers change."""

import random

import numpy as np
import pytest

from vllm_kv_offload_plugin.cache.policies.ages import BUCKETS, WIDTHS, best_plan, bucket_of
from vllm_kv_offload_plugin.cache.policies.candidates import Candidates
from vllm_kv_offload_plugin.cache.policies.survival import FEATURES, SpellKind, SurvivalModel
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


def _traits(rng):
    return bytes([rng.randrange(len(SpellKind)), *(rng.randrange(3) for _ in range(FEATURES))])


def _fitted_model(rng):
    """Most come back after a pause that their traits decide, so values rise and then fall."""
    model = SurvivalModel()
    for _ in range(3000):
        number = model.open(traits := _traits(rng), 0.0)
        if rng.random() < 0.7:
            model.close(number, 4 ** traits[1] * rng.lognormvariate(1, 0.5), 1.0)
    list(model.refit(1000.0))
    return model


@pytest.mark.parametrize("seed", range(3))
def test_lowest_is_that_of_a_full_search_while_candidates_age(seed):
    rng, now, spells = random.Random(seed), 0.0, {}
    model = _fitted_model(rng)
    candidates = Candidates(model)

    def standing(run):
        traits, opened_at, pace, weight = spells[run]
        return model.value(traits, (now - opened_at) * pace)[0] * weight, opened_at

    for _ in range(1000):
        now += rng.expovariate(2)
        candidates.begin_step(now, is_model_new=False)
        for _ in range(rng.randrange(1, 3)):
            run = Run(None, 0, bytearray(), 0)
            spells[run] = _traits(rng), now - rng.random(), rng.choice([0.5, 1.0]), 1 + rng.random()
            candidates.put(run, *spells[run])
        while len(spells) > 150:
            victim, value = candidates.lowest([0], now)
            assert value == standing(victim)[0] == pytest.approx(min(map(standing, spells))[0])
            candidates.discard(victim)
            del spells[victim]


def test_a_candidate_is_not_valued_again_in_each_bucket(mocker):
    model = _fitted_model(random.Random(0))
    candidates, valued = Candidates(model), mocker.spy(model, "value")
    worthless = Run(None, 0, bytearray(), 0)
    candidates.put(worthless, TRAITS, 0.0, 1.0, 0.0)
    candidates.put(Run(None, 0, bytearray(), 0), back_in_a_minute := b"\0\2\0\0\0", 0.0, 1.0, 1.0)
    for step in range(100):
        candidates.begin_step(step / 10, is_model_new=False)
        assert candidates.lowest([0], step / 10)[0] is worthless
    times = [call.args[0] for call in valued.call_args_list].count(back_in_a_minute)
    assert 0 < times < bucket_of(10.0) / 3


def test_best_plan_of_a_constant_rate_earns_that_rate():
    assert best_plan(0.01 * WIDTHS, 10)[0] == pytest.approx(0.01)


def test_best_plan_waits_for_a_fixed_pause():
    hazards = np.where(np.arange(BUCKETS) == 20, 1000.0, 1e-12)
    waited = WIDTHS[10:20].sum() + WIDTHS[20] / 1000
    assert best_plan(hazards, 10) == (pytest.approx(1 / waited), 20)


def test_a_change_of_borrowers_does_not_search_all_candidates_again(mocker):
    driver = Driver(2000, policy="hazard", quotas={str(tenant): 5 for tenant in range(200)})
    searches = mocker.spy(Candidates, "_list_lowest")
    for number in range(1500):
        driver.ask([(number, n) for n in range(4)], tenant=str(number % 200), after_s=0.01)
    assert 0 < searches.call_count < 100
