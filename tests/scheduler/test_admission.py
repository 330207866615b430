"""Agents that wait for each answer, on an engine whose cache can't hold them all."""

import pytest

from vllm_kv_offload_plugin.cache.forecast.pauses import Pauses
from vllm_kv_offload_plugin.scheduler.queue import admission

from ..simulation.model import Script
from ..simulation.scripts import text

PROMPT, TURNS = 120, 12


def engine(start, settings=None, **options):
    """The device and RAM hold about five conversations."""
    settings = {"max_hold_s": 100, "allow_explain": True, "lookup_timeout_s": 1} | (settings or {})
    options = {"is_overloaded": True, "holds_long": True} | options
    sizes = {"device_blocks": 50, "host_tokens": 400, "batch_tokens": 16}
    return start("full", settings=settings, **sizes, **options)


def run_agents(world, params_of=lambda agent: {}, agents=10, is_repeated=True, pause_s=0.05):
    """Returns the seconds that they take, and each one's holds."""
    began, turns, holds = world.timeline.now, [0] * agents, [[] for _ in range(agents)]
    due, sent = dict.fromkeys(range(agents), began), {}
    while due or sent:
        for agent in [agent for agent, at in due.items() if at <= world.timeline.now]:
            seed = agent if is_repeated else f"{agent} {turns[agent]}"
            script = Script(text(PROMPT + 2 * turns[agent], seed), 4)
            name = f"{agent} {turns[agent]}"
            sent[agent] = world.submit(name, script, explain=True, **params_of(agent))
            del due[agent]
        world.step(force=True)
        for agent in [agent for agent, request in sent.items() if request.is_finished()]:
            account = world.replies[sent.pop(agent).request_id]["explain"]
            holds[agent] += [account["held"]] if "held" in account else []
            turns[agent] += 1
            if turns[agent] < TURNS:
                due[agent] = world.timeline.now + pause_s
    return world.timeline.now - began, holds


def test_overloaded_engine_finishes_sooner_and_says_who_was_held(start):
    without, no_holds = run_agents(engine(start, {"max_hold_s": 0}))
    world = engine(start)
    seconds, holds = run_agents(world)
    assert seconds < 0.8 * without and not any(no_holds)
    held = [hold for own in holds for hold in own]
    assert all(hold["seconds"] > 0 and hold["gpu_share"] > 0 for hold in held)
    assert len(world.total("hold_seconds")) == len(held) > 0
    assert world.total("released_requests/fits") == sum(h["released"] == "fits" for h in held)
    assert world.total("held_requests") == 0


def test_no_request_is_held_past_the_longest_hold(start):
    _, holds = run_agents(
        engine(start, {"max_hold_s": 1.5})
    )  # The simulator checks each lookup too.
    assert "max_hold" in {hold["released"] for own in holds for hold in own}


def test_longest_hold_grows_with_the_conversations_in_progress(start):
    def longest(agents):
        _, holds = run_agents(engine(start, holds_long=False), agents=agents)
        return max(hold["seconds"] for own in holds for hold in own if hold["released"] == "turn")

    assert longest(20) > 1.5 * longest(10)


@pytest.mark.parametrize("load", [{"agents": 3}, {"is_repeated": False}], ids=str)
def test_nobody_is_held_where_that_would_save_no_work(start, load):
    assert not any(run_agents(engine(start), **load)[1])


def test_nobody_is_held_while_a_tier_brings_conversations_back(start, monkeypatch):
    world = engine(
        start, {"load_or_recompute": False, "transfer_timeout_s": 9}, tiers=[{}], wide_transit=True
    )
    monkeypatch.setattr(admission, "_OWN_WAIT", 0.01)
    assert not any(run_agents(world, pause_s=0.5)[1])


def test_many_paused_conversations_are_not_priced_anew_for_each_request(start, mocker):
    world = engine(start)
    for seed in range(100):
        world.serve(Script(text(17, seed), 1))
    priced = mocker.spy(Pauses, "outlook")
    for seed in range(100, 130):
        world.serve(Script(text(17, seed), 1))
    assert 0 < priced.call_count <= 10


def test_urgent_request_is_never_held_for_less_urgent_ones(start):
    _, holds = run_agents(engine(start, priority=True), lambda agent: {"urgency": int(agent < 8)})
    assert any(holds[:8]) and not any(holds[8:])


def test_tenant_within_its_share_is_not_held_for_another(start):
    _, holds = run_agents(engine(start), lambda agent: {"tenant": "many" if agent < 9 else "one"})
    assert any(holds[:9]) and not holds[9]


def computed_for_a_batch(world, documents=14, questions=4):
    """Each question is asked of every document in turn."""
    requests = [
        world.submit(
            f"{n} {q}", Script(text(PROMPT, n) + text(5, f"question {q}"), 2), explain=True
        )
        for q in range(questions)
        for n in range(documents)
    ]
    world.drain()
    accounts = [world.replies[request.request_id]["explain"] for request in requests]
    return sum(sum(account["missed_tokens"].values()) for account in accounts) / documents


def test_batch_computes_each_document_about_once(start):
    assert computed_for_a_batch(engine(start, {"max_hold_s": 0})) > 2 * PROMPT
    assert computed_for_a_batch(engine(start)) < 1.1 * (PROMPT + 4 * 5)


def test_batch_is_not_held_for_requests_that_hit_little_themselves(start):
    world, users = engine(start, is_overloaded=False), range(20)
    for user in users:
        world.submit(f"first {user}", Script(text(17, user), 1))
        world.drain()
    for user in users:
        world.submit(str(user), Script(text(17, user)[:16] + text(60, f"new {user}"), 9))
    world.drain()
    assert world.total("hit_tokens/0:primary") and not world.total("hold_seconds")
