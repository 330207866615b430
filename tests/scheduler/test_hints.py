"""A client says when its conversation returns, or that it is finished."""

import math

import pytest

from vllm_kv_offload_plugin.tiering import returns

from ..cache.invariants import runs_of
from ..simulation.model import Script
from ..simulation.scripts import ask, next_turn, text

FINISHED = [{"finished": True}, {"hints": ["cpu.finished"]}]
IN_100_S = [{"returns_in_s": 100}, {"hints": ["cpu.returns"], "lease": {"in_s": 100}}]


def small_ram(start, policy="lru", *, tiers=(), **settings):
    """RAM holds three prompts of 41 tokens."""
    settings |= {"eviction_policy": policy, "spill": False, "lookup_timeout_s": 1}
    return start("full", host_tokens=120, tiers=list(tiers), settings=settings)


def wait(world, seconds):
    world.timeline.pass_time(seconds)
    world.step(force=True)
    world.drain()


def finished_from(world):
    return [run.start for run in runs_of(world.halves[0]._ram._cache) if run.is_finished]


def hits_by_tier(world, script):
    world.serve(script, explain=True, max_offload_tokens=0)
    return [*world.replies.values()][-1]["explain"]["hit_tokens"]


@pytest.mark.parametrize("policy", ["lru", "arc", "hazard"])
@pytest.mark.parametrize("hint", FINISHED)
def test_finished_conversation_is_dropped_first(start, policy, hint):
    world = small_ram(start, policy)
    for seed, params in enumerate([{}, {}, hint, {}]):
        world.serve(ask(41, seed), **params)
    assert [world.serve(ask(41, s), max_offload_tokens=0) for s in range(4)] == [40, 40, 0, 40]


def test_finished_conversation_stays_while_there_is_room_and_may_go_on(start):
    world = small_ram(start)
    for seed, params in [(0, {}), (1, {"finished": True})]:
        world.serve(ask(41, seed), **params)
    assert world.serve(ask(41, 1)) == 40
    world.serve(ask(41, 2))
    world.serve(ask(41, 3))
    assert world.serve(ask(41, 1)) == 40


def test_hint_does_not_reach_a_prefix_that_others_share(start):
    world = small_ram(start)
    world.serve(ask(41, "old"))
    system = ask(24, "system", 1)
    world.serve(next_turn(system, more=8))
    world.serve(ask(33, "system"), finished=True)
    assert finished_from(world) == [3]


def test_tenant_cannot_finish_what_another_pays_for(start):
    world = small_ram(start, tenant_quotas={"a": 320, "b": 320})
    world.serve(ask(41, 0), tenant="a")
    world.serve(ask(41, 0), tenant="b", finished=True)
    assert not finished_from(world)


@pytest.mark.parametrize("hint", IN_100_S)
def test_conversation_is_back_in_ram_shortly_before_it_is_due(start, hint):
    world = small_ram(start, tiers=[{}], allow_explain=True)
    world.serve(ask(41, "due"), **hint)
    for seed in range(4):
        world.serve(ask(41, seed))
    wait(world, 50)
    assert "read" not in [name for name, _ in world.tier_calls]
    wait(world, 30)
    assert hits_by_tier(world, ask(41, "due")) == {"0:primary": 40}


def test_conversation_is_fetched_in_time_while_others_only_decode(start):
    world = small_ram(start, tiers=[{}], allow_explain=True)
    world.serve(ask(41, "due"), returns_in_s=100)
    for seed in range(4):
        world.serve(ask(41, seed))
    decoding = world.submit("long", ask(9, output_tokens=60), max_offload_tokens=0)
    world.run_until(lambda: decoding.num_output_tokens > 10)
    world.tier_calls.clear()
    world.timeline.pass_time(80)
    world.run_until(lambda: decoding.num_output_tokens > 40)
    assert "read" in [name for name, _ in world.tier_calls]
    world.drain()
    assert hits_by_tier(world, ask(41, "due")) == {"0:primary": 40}


@pytest.mark.parametrize("obstacle", ["overdue", "reset", "forbidden", "too many"])
def test_nothing_is_fetched_early_when(start, monkeypatch, obstacle):
    monkeypatch.setattr(returns, "_MOST_CHUNKS", 4 if obstacle == "too many" else 5)
    world = small_ram(start, tiers=[{}], allow_explain=True)
    params = {"kv_load_tiers": []} if obstacle == "forbidden" else {}
    world.serve(ask(41, "due"), returns_in_s=100, **params)
    for seed in range(4):
        world.serve(ask(41, seed))
    if obstacle == "reset":
        assert world.reset(connector=True, new_weights=False)
    wait(world, 300 if obstacle == "overdue" else 80)
    assert "0:primary" not in hits_by_tier(world, ask(41, "due"))


def test_hazard_keeps_what_is_due_soon_over_what_is_due_late(start):
    def hits(soon, late):
        world, total = small_ram(start, "hazard"), 0
        for chat in range(20):
            world.serve(ask(41, chat), **soon)
            for other in range(4):
                world.timeline.pass_time(2)
                world.serve(ask(41, f"{chat} {other}"), **late)
            total += world.serve(ask(41, chat), **late) == 40
        return total

    assert hits({"returns_in_s": 8}, {"returns_in_s": 5000}) == 20 > hits({}, {})


@pytest.mark.parametrize("value", [0, -1, "soon", True, math.nan, math.inf, [], 2**63])
def test_nonsense_never_stops_a_request(start, value):
    world = small_ram(start, "hazard", tiers=[{}])
    world.serve(ask(41), returns_in_s=value, finished=value if value is not True else 1)
    assert world.serve(ask(41), hints=["cpu.returns"], lease={"in_s": value}) == 40


def test_tenant_retains_no_more_than_its_own_share(start):
    quotas = {"greedy": 5 * 64, "other": 10 * 64}
    world = small_ram(start, tenant_quotas=quotas, max_retained_share=0.9)
    for seed in (0, 1):
        lease = {"lease_id": str(seed)}
        world.serve(ask(41, seed), tenant="greedy", hints=["cpu.retain"], lease=lease)
    for seed in (2, 3):
        world.serve(ask(41, seed), tenant="other")
    assert [world.serve(ask(41, s), max_offload_tokens=0) for s in range(4)] == [40, 0, 40, 40]


def test_only_small_parameters_outlast_a_request(start, mocker):
    world = small_ram(start, tiers=[{}])
    touch = mocker.spy(world.halves[0]._ram.managers[0], "touch")
    world.serve(ask(41), returns_in_s=100, text="x" * 10_000, items=[0] * 10_000)
    assert touch.call_args.args[1].kv_transfer_params == {"returns_in_s": 100}


def test_session_is_the_default_lease(start):
    world = start("full")
    retained = []
    for hint in ("cpu.retain", "cpu.invalidate", "cpu.release"):
        world.serve(ask(41), hints=[hint], lease={"ttl_s": 9}, session_id="chat")
        retained.append(world.halves[0]._ram.hints.frames)
    assert retained == [5, 5, 0], "an invalidation must name its lease"


def test_invalidated_lease_is_dropped_but_for_what_others_have(start):
    world, first = start("full"), ask(17)
    own, other = next_turn(first, 22), Script(first.tokens[:16] + text(25, "other"), 2)
    world.serve(own, hints=["cpu.retain"])
    world.serve(other)
    world.serve(ask(3), hints=["cpu.invalidate"], tenant="stranger")
    assert world.serve(own) == 40
    world.serve(ask(3), hints=["cpu.invalidate"])
    assert [world.serve(script) for script in (own, other)] == [16, 40]


def test_request_that_invalidates_itself_leaves_nothing_in_ram(start):
    world = start("full")
    world.serve(ask(41), hints=["cpu.invalidate"], lease={"scope": "request"})
    assert world.serve(ask(41)) == 0
