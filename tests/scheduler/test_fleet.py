"""Engines that share a tier: whose weights name the KV, and a decode engine that waits for it."""

import pytest

from ..simulation.scenario import STEP_S
from ..simulation.scripts import ask


@pytest.mark.parametrize("ranks", [{"tp": 2}, {"pp": 2}, {"tp": 2, "equal_ranks": 2}], ids=str)
def test_new_weights_on_one_rank_alone_make_all_stored_kv_miss(start, ranks):
    world = start("mla" if "equal_ranks" in ranks else "full", tiers=[{}], **ranks)
    world.serve(ask(50))
    assert world.reset(connector=True, new_weights=False)
    assert world.serve(ask(50)) == 48
    before = set(world.stores[0])
    assert world.reset(connector=True)
    assert world.serve(ask(50)) == 0
    assert len(set(world.stores[0]) - before) == len(before)


@pytest.fixture
def prefilled(start):
    """An engine with nothing cached, and what another is about to write to its tier."""
    world = start("full", tiers=[{}], settings={"lookup_timeout_s": 100 * STEP_S})
    world.serve(ask(50))
    records = dict(world.stores[0])
    world.stores[0].clear()
    assert world.reset(connector=True, new_weights=False)
    return world, records


@pytest.mark.parametrize(
    ("params", "late_steps", "loaded"),
    [
        ({"await_prefill": True}, 0, 48),
        ({"await_prefill": True}, 20, 48),
        ({"await_prefill": True}, 90, 0),
        ({"await_prefill": "yes"}, 20, 0),
        ({}, 20, 0),
    ],
)
def test_decode_engine_waits_a_while_for_the_prefill_engines_writes(
    prefilled, params, late_steps, loaded
):
    world, records = prefilled
    request, due = world.submit("decode", ask(50), **params), late_steps * STEP_S
    due += world.timeline.now
    world.run_until(lambda: request.num_output_tokens or world.timeline.now >= due)
    world.stores[0].update(records)
    world.drain()
    assert (world.hits[request], request.num_output_tokens) == (loaded, 2)


def test_waiting_for_a_prefill_holds_up_no_other_request(prefilled):
    world, _ = prefilled
    waiting = world.submit("decode", ask(50), await_prefill=True)
    other = world.submit("other", ask(50, 1))
    world.run_until(other.is_finished)
    assert waiting.num_output_tokens == 0
