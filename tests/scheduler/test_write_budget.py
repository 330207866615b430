"""`max_write_bytes_per_day`."""

import pytest

from ..simulation.scripts import ask
from .test_tiers import from_tiers, tier_total

BUDGET = 20_000


def limited(start, **options):
    return start("full", tiers=[{"max_write_bytes_per_day": BUDGET}], pack_chunks=4, **options)


@pytest.mark.parametrize("ranks", [{}, {"tp": 2}, {"pp": 2}], ids=str)
def test_a_day_writes_no_more_and_the_next_day_goes_on(start, ranks):
    world = limited(start, **ranks)
    for _ in range(2):
        for seed in range(40):
            world.serve(ask(65, seed))
    assert BUDGET / 2 < tier_total(world, "write_bytes") <= BUDGET
    assert tier_total(world, "stores_dropped")
    world.timeline.pass_time(88_000)
    world.serve(ask(65, "next day"))
    assert from_tiers(world, ask(65, "next day")) == 64


@pytest.mark.parametrize("policy", ["lru", "hazard"])
def test_what_comes_back_is_written_after_a_flood_of_what_does_not(start, policy):
    world = limited(start, settings={"eviction_policy": policy})
    for seed in range(60):
        world.serve(ask(65, seed))
    for _ in range(2):
        world.serve(ask(65, "wanted"))
    assert from_tiers(world, ask(65, "wanted")) == 64


def test_a_higher_priority_gets_further_into_the_budget(start):
    world = limited(start, settings={"eviction_policy": "lru", "priority_range": [0, 1]})
    for seed in range(60):
        world.serve(ask(65, seed))
    world.serve(ask(65, "low"))
    world.serve(ask(65, "high"), priority=1)
    assert [from_tiers(world, ask(65, seed)) for seed in ("high", "low")] == [64, 0]
