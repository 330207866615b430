"""Both halves with tiers, whose jobs and faults are simulated."""

from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_kv_offload_plugin.cache.forecast.costs import Rate, is_load_too_slow
from vllm_kv_offload_plugin.scheduler.queue import lookups
from vllm_kv_offload_plugin.tiering import prefetch

from ..simulation.copies import NEVER
from ..simulation.model import Script
from ..simulation.scenario import LOOKUP_TIMEOUT_S, TRANSFER_TIMEOUT_S, Group
from ..simulation.scripts import ask, next_turn, text
from ..simulation.tiers import SimulatedTier

MODELS = [("full",), ("window", "full"), ("chunked", "full"), ("mamba", "full"), ("mamba",)]
every_model = pytest.mark.parametrize("groups", MODELS, ids="+".join)


def from_tiers(world, script, **params):
    world.drain()
    assert world.reset(connector=True, new_weights=False)
    return world.serve(script, **params)


def tier_total(world, name, position=1):
    return world.total(f"tiering_{name}/{position}:SimulatedTier")


def calls(world, name):
    return [amount for called, amount in world.tier_calls if called == name]


@every_model
@pytest.mark.parametrize("tokens", [0, 32])
@pytest.mark.parametrize("ranks", [{}, {"tp": 2, "equal_ranks": 2}, {"pp": 2}], ids=str)
def test_prompt_and_answer_come_back(start, groups, tokens, ranks):
    world = start(*groups, tiers=[{"tokens": tokens}], settings={"lookup_timeout_s": 1}, **ranks)
    first = ask(75, output_tokens=30)
    world.serve(first)
    assert from_tiers(world, next_turn(first)) == 104
    assert from_tiers(world, first) == 72


def test_prompt_takes_few_records_and_a_hit_ends_inside_one(start):
    world = start("full", tiers=[{"tokens": 64}])
    world.serve(ask(140))
    assert len(world.stores[0]) == 2 * 3  # Each pack has an index.
    assert from_tiers(world, Script(text(100) + text(30, seed=1), 2)) == 96


def test_each_stretch_comes_from_the_fastest_tier_that_has_it(start):
    world = start("full", tiers=[{}, {"tokens": 32}])
    world.serve(ask(140))
    for key in list(world.stores[0])[6:]:
        del world.stores[0][key]
    assert from_tiers(world, ask(140)) == 136
    assert [world.total(f"hit_tokens/{n}:SimulatedTier") for n in (1, 2)] == [48, 88]
    assert len(world.stores[0]) == 17


@every_model
@pytest.mark.parametrize("pack_chunks", [1, 4])
def test_record_that_is_bad_in_one_tier_comes_from_the_next(start, groups, pack_chunks):
    world = start(
        *groups, tiers=[{}, {}], pack_chunks=pack_chunks, settings={"lookup_timeout_s": 1}
    )
    world.serve(ask(75))
    for key, value in world.stores[0].items():
        if value[:4] == b"KVOP" or groups == ("mamba",):
            world.stores[0][key] = value[:-1] + bytes([value[-1] ^ 1])
    assert from_tiers(world, ask(75)) == 72
    assert tier_total(world, "bad_records") and world.total("hit_tokens/2:SimulatedTier")


@pytest.mark.parametrize(("length", "steps", "hit"), [(40, 1, 0), (41, 2, 40)])
def test_request_with_little_to_gain_does_not_wait_for_a_probe(start, length, steps, hit):
    world = start("full", tiers=[{}], settings={"tier_min_tokens": 40})
    world.submit("first", ask(length, output_tokens=1))
    world.generate()
    assert min(world.scheduler.current_step, 2) == steps
    assert not world.total("missed_tokens/too_slow")
    assert bool(world.total("missed_tokens/not_asked")) == (not hit)
    assert bool(world.total("missed_tokens/never_seen")) == bool(hit)
    assert from_tiers(world, ask(length)) == hit


def test_hit_in_a_fast_tier_does_not_wait_for_a_slow_one(start):
    world = start("full", tiers=[{}, {}], settings={"probe_timeout_s": 100})
    world.serve(ask(50))
    world.fates["probe"] += [None, "late"]
    assert from_tiers(world, ask(50)) == 48


@pytest.mark.parametrize(("mode", "stored", "hit"), [("write", 6, 0), ("read", 0, 0)])
def test_access_mode(start, mode, stored, hit):
    world = start("full", tiers=[{"access_mode": mode}])
    world.serve(ask(50))
    assert from_tiers(world, ask(50)) == hit
    assert len(world.stores[0]) == stored
    assert bool(calls(world, "contains")) == (mode == "read")


def test_reuse_filter_holds_for_tiers_but_lets_their_hits_in(start):
    world = start("full", tiers=[{}], settings={"store_threshold": 2})
    world.serve(ask(50))
    assert not world.stores[0]
    world.serve(ask(50))
    assert from_tiers(world, ask(50)) == 48


def test_limits_of_one_request_hold_for_tiers(start):
    world = start("full", tiers=[{}])
    world.serve(ask(90), max_offload_tokens=70)
    assert len(world.stores[0]) == 8
    assert from_tiers(world, ask(90), max_load_tokens=30, max_offload_tokens=0) == 24
    assert calls(world, "read") == [64 + 68] * 3


def test_reads_start_while_the_request_still_queues(start):
    world = start("full", tiers=[{}], max_running=1, settings={"weights_are_fixed": True})
    world.serve(ask(50))
    assert world.reset(connector=True, new_weights=False)
    running = world.submit("running", ask(5, seed=1, output_tokens=30))
    world.submit("queued", ask(50))
    world.run_until(lambda: tier_total(world, "read_bytes"))
    assert running.num_output_tokens < 10


@every_model
@pytest.mark.parametrize("fault", ["fail", "refuse", "late", "never"])
@pytest.mark.parametrize("stage", ["probe", "read"])
def test_tier_that_fails_on_one_rank_is_a_miss_within_the_deadline(start, groups, stage, fault):
    # A probe has a short deadline of its own.
    timeout = 10 if stage == "probe" else LOOKUP_TIMEOUT_S
    world = start(*groups, tp=2, tiers=[{}], settings={"lookup_timeout_s": timeout})
    world.serve(ask(50))
    world.drain()
    assert world.reset(connector=True, new_weights=False)
    world.fates[stage] += [None, fault]
    request, arrived = world.submit("victim", ask(50)), world.timeline.now
    world.run_until(lambda: request in world.hits)
    assert world.hits[request] == 0
    assert world.timeline.now - arrived < 1.5 * LOOKUP_TIMEOUT_S
    world.drain()
    assert tier_total(world, "failures") >= 1
    world.timeline.pass_time(NEVER)
    world.step(force=True)
    assert from_tiers(world, ask(50)) == 48


def test_record_that_goes_between_probe_and_read_is_not_tried_for_ever(start):
    world = start("full", tiers=[{}], tier_steps=0.5)
    world.serve(ask(100))
    assert world.reset(connector=True, new_weights=False)
    world.tier_calls.clear()
    request = world.submit("victim", ask(100))
    world.run_until(lambda: len(calls(world, "contains")) >= 2)
    del world.stores[0][list(world.stores[0])[5]]
    world.drain()
    assert (world.hits[request], len(calls(world, "read"))) == (
        40,
        6 + 4 + 1,
    )  # Two jobs, and one old name.
    assert from_tiers(world, ask(100)) == 96


def test_storing_resumes_when_the_tier_does_and_reads_go_on_meanwhile(start, logged):
    world = start("full", tiers=[{}])
    world.serve(ask(50))
    world.fates["write"].append("refuse")
    for seed in (1, 2):
        world.serve(ask(50, seed))
    assert (len(world.stores[0]), tier_total(world, "stores_dropped")) == (6, 2)
    assert tier_total(world, "up") == 0
    assert from_tiers(world, ask(50)) == 48
    world.timeline.pass_time(1)
    world.serve(ask(50, seed=3))
    assert (len(world.stores[0]), tier_total(world, "up")) == (12, 1)
    assert sum("are paused" in message for message in logged) == 1


def test_stalled_tier_loses_stores_and_slows_neither_the_engine_nor_another_tier(start):
    world = start("full", tiers=[{}, {}], host_tokens=800)
    world.fates["write"] += [None, "never"] * 3
    steps = []
    for seed in range(20):
        before = world.scheduler.current_step
        world.submit(str(seed), ask(50, seed))
        world.generate()
        steps.append(world.scheduler.current_step - before)
    world.drain()
    assert len(world.stores[0]) == 20 * 6 > len(world.stores[1])
    assert tier_total(world, "stores_dropped", 2) >= 3
    assert max(steps) <= 4  # The probe, and two tokens.


def test_fifty_queued_hits_with_ram_for_five_read_little_more_than_they_use(start):
    settings = {"cpu_bytes_to_use": 5 * 12 * 512, "lookup_timeout_s": 10}
    world = start(Group("full", 8, width=8), tiers=[{}], tier_steps=2, settings=settings)
    for seed in range(50):
        world.serve(ask(97, seed))
    assert world.reset(connector=True, new_weights=False)
    requests = [world.submit(str(seed), ask(97, seed)) for seed in range(50)]
    world.drain()
    assert [world.hits[request] for request in requests] == [96] * 50
    assert sum(calls(world, "read")) <= 1.2 * 50 * 96 * 64


def test_requests_on_one_prefix_read_it_once(start):
    world = start("full", tiers=[{}], tier_steps=1)
    world.serve(ask(97))
    assert world.reset(connector=True, new_weights=False)
    for number in range(10):
        world.submit(str(number), ask(97))
    world.drain()
    assert sum(calls(world, "read")) == 12 * (64 + 68)


def test_request_that_arrives_between_a_reset_and_new_weights_sees_no_old_kv(start):
    from vllm.v1.core.sched.interface import PauseState

    world = start("full", tiers=[{}])
    world.serve(ask(50))
    world.scheduler.set_pause_state(PauseState.PAUSED_NEW)
    assert world.reset(connector=True, new_weights=False)
    request = world.submit("early", ask(50))
    for _ in range(5):
        world.step(force=True)
    world.weights += 1
    world.scheduler.set_pause_state(PauseState.UNPAUSED)
    world.drain()
    assert world.hits[request] == 0
    assert from_tiers(world, ask(50)) == 48


@pytest.mark.parametrize(
    ("algorithm", "seed", "warns"),
    [("sha256", None, False), ("xxhash", None, True), ("xxhash_cbor", "1", False)],
)
def test_hashes_that_no_other_start_shares_are_said_at_start(
    start, mocker, monkeypatch, logged, algorithm, seed, warns
):
    world = start("full", tiers=[{}])
    monkeypatch.setenv("PYTHONHASHSEED", seed or "")
    if seed is None:
        monkeypatch.delenv("PYTHONHASHSEED")
    mocker.patch.object(world.config.cache_config, "prefix_caching_hash_algo", algorithm)
    type(world.scheduler.connector)(
        world.config, world.scheduler.connector.role, world.scheduler.kv_cache_config
    )
    assert any("hashes have a random seed" in message for message in logged) == warns


@pytest.mark.parametrize("load_or_recompute", [True, False])
def test_slow_tier_is_skipped_and_measured_again_later(start, mocker, load_or_recompute):
    settings = {
        "lookup_timeout_s": 9,
        "transfer_timeout_s": 9,
        "load_or_recompute": load_or_recompute,
    }
    world = start("full", tiers=[{}], settings=settings)
    world.serve(ask(100))
    world.fates["read"] += ["late"] * 3
    mocker.patch("tests.simulation.tiers.TRANSFER_TIMEOUT_S", 1)  # So late means over a second.
    hits = [from_tiers(world, ask(100)) for _ in range(2)]
    world.timeline.pass_time(31)
    hits.append(from_tiers(world, ask(100)))
    assert hits == [96, 0 if load_or_recompute else 96, 96]
    assert world.total("missed_tokens/too_slow") == 96 * load_or_recompute


@given(st.integers(1, 2000), st.integers(1, 2000))
def test_load_is_skipped_only_if_twice_as_slow_and_250_ms_slower(load, compute):
    read, prefill = Rate(1), Rate(1)
    assert not is_load_too_slow([(read, load)], prefill, compute, 0)
    read.add(1024, 1, 0)
    assert not is_load_too_slow([(read, load)], prefill, compute, 0)
    prefill.add(1024, 1, 0)
    expected = load >= 2 * compute and load - compute >= 256
    assert is_load_too_slow([(read, load)], prefill, compute, 0) == expected


def test_clean_shutdown_flushes_queued_writes_within_a_deadline(start):
    world = start("full", tiers=[{}, {}], tier_steps=15, served=False)
    world.fates["write"] += [None, "never"]
    world.submit("last", ask(50, output_tokens=5))
    world.generate()
    assert not world.stores[0]
    began = world.timeline.now
    world.shut_down()
    assert (len(world.stores[0]), len(world.stores[1])) == (6, 0)
    assert world.timeline.now - began < 11


def test_a_read_that_ends_late_lands_in_no_other_prompts_frames(start):
    settings = {"eviction_policy": "lru", "lookup_timeout_s": LOOKUP_TIMEOUT_S}
    world = start("full", host_tokens=320, tiers=[{}], settings=settings)
    world.serve(ask(81))
    world.fates["read"].append("never")
    assert from_tiers(world, ask(81)) == 0
    world.timeline.pass_time(2 * TRANSFER_TIMEOUT_S)
    for seed in range(1, 7):
        world.serve(ask(81, seed))
    world.timeline.pass_time(NEVER)
    # The stand-in model checks every page that is loaded.
    assert [world.serve(ask(81, seed), kv_load_tiers=[]) for seed in (6, 5, 4)] == [80, 80, 16]


@pytest.mark.parametrize("params", [{"max_offload_tokens": 0}, {}])
def test_running_requests_that_store_nothing_take_no_room_from_a_tier_hit(start, params):
    settings = {"cpu_bytes_to_use": 14 * 64, "store_threshold": 0 if params else 2}
    world = start("full", tiers=[{}], settings=settings)
    for _ in range(2):
        world.serve(ask(81))
    assert world.reset(connector=True, new_weights=False)
    running = world.submit("running", ask(100, seed=1, output_tokens=40), **params)
    world.run_until(lambda: running.num_output_tokens)
    request = world.submit("hit", ask(81))
    world.run_until(lambda: request in world.hits)
    assert (world.hits[request], running.is_finished()) == (80, False)


def test_small_hits_pass_a_large_one_that_waits_for_room_but_not_for_ever(start):
    settings = {"cpu_bytes_to_use": 24 * 64, "lookup_timeout_s": 10}
    world = start("full", tiers=[{}], settings=settings)
    small = [ask(33, seed) for seed in range(2, 10)]
    for script in (ask(129), *small):
        world.serve(script)
    assert world.reset(connector=True, new_weights=False)
    running = world.submit("running", ask(80, seed=1, output_tokens=60), max_offload_tokens=80)
    world.run_until(lambda: running.num_output_tokens > 2)
    large = world.submit("large", ask(129))
    others = [world.submit(str(number), script) for number, script in enumerate(small)]
    world.run_until(lambda: running.num_output_tokens == 59)
    assert [request in world.hits for request in (large, *others)] == [0, 1, 1, 1, 1, 0, 0, 0, 0]
    world.drain()
    assert [world.hits[request] for request in (large, *others)] == [128, *[32] * 8]


def test_tier_whose_server_starts_after_the_engine_comes_up(start, mocker):
    attempts = []

    def open_tier(tier):
        attempts.append(tier)
        if len(attempts) < 3:
            raise ConnectionRefusedError("not yet")
        tier.store = tier.world.stores[0]

    make = SimulatedTier.__init__
    mocker.patch.object(SimulatedTier, "__init__", lambda t, s: make(t, s) or delattr(t, "store"))
    mocker.patch.object(SimulatedTier, "open", open_tier)
    world = start("full", tiers=[{}])
    for _ in range(2):
        world.serve(ask(50))
        world.timeline.pass_time(120)
    assert (from_tiers(world, ask(50)), len(attempts)) == (48, 3)


def test_step_probes_for_a_bounded_number_of_requests_in_queue_order(start, monkeypatch):
    monkeypatch.setattr(prefetch, "_MOST_PROBES_IN_A_STEP", 4)
    world = start("full", tiers=[{}], settings={"lookup_timeout_s": 1})
    requests = [world.submit(str(seed), ask(20, seed)) for seed in range(10)]
    world.step()
    unprobed = world.halves[0]._waiting.tiers.prefetches._unprobed
    assert [waiting.request.request for waiting in unprobed] == requests[4:]
    world.drain()
    assert all(request.num_output_tokens == 2 for request in requests)


def test_step_asks_about_a_bounded_number_of_requests_however_many_wait(start, monkeypatch):
    monkeypatch.setattr(lookups, "_MOST_DEFERRED_IN_A_STEP", 10)
    settings = {"lookup_timeout_s": 10}
    world = start("full", tiers=[{}], tier_steps=3, batch_tokens=40, settings=settings)
    for seed in range(5):
        world.serve(ask(20, seed))
    assert world.reset(connector=True, new_weights=False)
    requests = [world.submit(str(seed), ask(20, seed)) for seed in range(200)]
    half, asked = world.halves[0], []
    monkeypatch.setattr(half, "lookup", Mock(wraps=half.lookup))
    while world.scheduler.has_requests():
        world.step()
        asked.append(half.lookup.call_count)
        half.lookup.reset_mock()
    assert 10 < max(asked) <= 20
    assert [world.hits[request] for request in requests[:5]] == [16] * 5


def test_damage_that_a_probe_finds_is_a_fault_and_no_new_prompt(start):
    world = start("full", tiers=[{}], pack_chunks=250)
    world.serve(ask(50))
    world.stores[0].update(dict.fromkeys(world.stores[0], b"damaged"))
    assert from_tiers(world, ask(50)) == 0
    assert world.total("missed_tokens/tier_fault") == 48


def test_write_outlasts_a_step_that_is_longer_than_its_deadline(start):
    world = start("full", tiers=[{}], async_scheduling=True, settings={"tier_min_tokens": 99})
    world.submit("slow", ask(50, output_tokens=3))
    world.step()
    world.timeline.pass_time(2 * world.halves[0]._settings.transfer_timeout_s)
    world.drain()
    assert not world.total("tiering_stores_dropped/1:SimulatedTier")


def test_what_ram_loses_while_a_request_waits_comes_from_the_tier(start):
    settings = {"eviction_policy": "lru", "spill": False, "max_hold_s": 0}
    world = start("full", tiers=[{}], host_tokens=80, max_running=1, settings=settings)
    world.serve(ask(49, "far"))
    assert world.reset(connector=False, new_weights=False)
    for name in ("near", "near again"):
        world.submit(name, ask(65, "near"))
    far = world.submit("far", ask(49, "far"))
    world.drain()
    assert world.hits[far] == 48 and world.total("hit_tokens/1:SimulatedTier")
