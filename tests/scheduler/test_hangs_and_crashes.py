"""Ways in which connectors have hung, stopped the engine, or leaked."""

import pytest
from vllm.v1.request import RequestStatus

from ..simulation.copies import NEVER
from ..simulation.run import state_of
from ..simulation.scripts import ask


def stored(world, *scripts):
    for script in scripts:
        world.serve(script)
    assert world.reset()


def test_store_that_never_ends_holds_up_a_lookup_only_until_its_deadline(start):
    world = start("full", prefix_caching=False)
    world.fates["store"].append("never")
    world.submit("writer", ask(50, output_tokens=1))
    world.generate()
    reader = world.submit("reader", ask(50))
    world.generate()
    assert world.halves[0].is_busy, "the reader went on before the copy's own deadline"
    assert world.hits[reader] == 0
    assert len(world.total("lookup_async_delay_seconds")) == 1
    world.drain()
    assert world.total("cpu_quarantined_bytes") == 6 * 64
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 48]


def test_lookup_waits_for_a_store_in_flight(start):
    world = start("full", prefix_caching=False, copy_steps=3)
    world.submit("writer", ask(50, output_tokens=1))
    world.generate()
    reader = world.submit("reader", ask(50))
    world.generate()
    assert world.hits[reader] == 48


def test_load_that_never_ends_is_recomputed_in_other_blocks(start):
    world = start("mamba", "full")
    stored(world, ask(50))
    world.fates["load"].append("never")
    request = world.submit("victim", ask(50))
    world.drain()
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert world.total("device_quarantined_blocks") == 7
    world.timeline.pass_time(NEVER)
    world.step(force=True)
    assert world.total("device_quarantined_blocks") == world.total("cpu_quarantined_bytes") == 0


def test_request_that_quarantine_leaves_no_room_for_fails_and_others_go_on(start):
    world = start("full", device_blocks=21)
    stored(world, ask(120))
    world.fates["load"].append("never")
    world.submit("large", ask(120))
    small = world.submit("small", ask(20, seed=1))
    world.drain()
    assert world.errors == ["large"]
    assert small.status == RequestStatus.FINISHED_LENGTH_CAPPED
    world.errors.clear()


def test_two_full_hits_that_together_fill_the_device_both_finish(start):
    world = start("full", device_blocks=21, copy_steps=2)
    scripts = [ask(81, seed) for seed in (0, 1)]
    stored(world, *scripts)
    requests = [world.submit(str(n), script) for n, script in enumerate(scripts)]
    world.drain()
    assert [world.hits[request] for request in requests] == [80, 80]


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_preempted_request_resumes_before_its_old_store_ends(start, async_scheduling):
    world = start("full", device_blocks=21, async_scheduling=async_scheduling)
    world.submit("senior", ask(70, seed=1, output_tokens=12), max_offload_tokens=0)
    world.fates["store"].append("late")
    script = ask(79, output_tokens=30)
    request = world.submit("junior", script)
    world.run_until(lambda: request.num_preemptions and request.status == RequestStatus.RUNNING)
    assert world.halves[0]._jobs._jobs
    world.drain()
    assert request.num_output_tokens == 30


def test_old_job_ends_after_its_request_id_was_reused(start):
    world = start("full", copy_steps=15)
    world.submit("same", ask(50, output_tokens=1))
    world.generate()
    world.submit("same", ask(50, seed=1, output_tokens=1))
    assert [world.serve(ask(50, seed)) for seed in (0, 1)] == [48, 48]


@pytest.mark.parametrize("fault", ["fail", "refuse", "late"])
@pytest.mark.parametrize("direction", ["load", "store"])
@pytest.mark.parametrize("parallelism", [{"tp": 2}, {"pp": 2}], ids=str)
def test_copy_that_goes_wrong_on_one_rank_is_a_counted_miss(start, parallelism, direction, fault):
    world = start("mamba", "full", **parallelism)
    assert world.config.kv_transfer_config.kv_load_failure_policy == "recompute"
    world.fates[direction] += [None, fault]
    world.serve(ask(49))
    request = world.reset() and world.submit("second", ask(49), max_offload_tokens=0)
    world.drain()
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED
    assert world.total(f"{direction}_failures") == 1
    world.timeline.pass_time(NEVER)
    world.step(force=True)
    assert [world.serve(ask(49)) for _ in range(2)] == [0, 48], "the bad entry was tried again"


@pytest.mark.parametrize(
    "state", ["queued", "deferred", "loading", "running", "preempted", "storing"]
)
def test_abort_in_every_state(start, state, mocker):
    world = start("window", "full", device_blocks=36, copy_steps=4, max_running=4)
    stored(world, ask(40))
    finished = mocker.spy(world.halves[0]._ram.managers[1], "request_finished")
    requests = [world.submit(str(n), ask(41 + n, output_tokens=60)) for n in range(6)]

    def in_state():
        return [r for r in requests if not r.is_finished() and state_of(world, r) == state]

    world.run_until(in_state)
    victim = in_state()[0]
    world.abort(victim.request_id)
    world.drain()
    assert all(r.num_output_tokens == 60 for r in requests if r is not victim)
    assert sorted(call.args[0].req_id for call in finished.call_args_list) == [*"012345"]


def test_prompt_that_is_found_but_never_loaded_holds_nothing(start):
    world = start("full", device_blocks=21)
    stored(world, ask(100))
    hog = world.submit("hog", ask(100, seed=1, output_tokens=20))
    world.submit("never scheduled", ask(100))
    world.run_until(lambda: hog.num_output_tokens > 3)
    assert len(world.halves[0]._ram._cache.leases) == 1
    world.abort("never scheduled")
    world.drain()
    on_device = world.submit("on the device", ask(100, seed=1))
    world.drain()
    assert world.hits[on_device] == world.moved_blocks["load"] == 0


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_sleep_straight_after_generate(start, async_scheduling):
    world = start("mamba", "full", served=False, copy_steps=8, async_scheduling=async_scheduling)
    for seed in range(5):
        world.submit(str(seed), ask(50, seed, output_tokens=1))
        world.generate()
        world.sleep_and_wake()
    assert world.reached["sleep"] == 5
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 48]


@pytest.mark.parametrize("mode", ["abort", "wait"])
def test_served_sleep_under_load_drains_and_can_keep_ram(start, mode):
    world = start("window", "full", copy_steps=8)
    for seed in range(5):
        world.submit(str(seed), ask(50, seed, output_tokens=30))
    world.step()
    world.sleep_and_wake(mode, reset_connector=False)
    assert world.reached["sleep"] == 1
    assert world.serve(ask(50)) == 48


def test_reset_of_running_requests_raises_while_pinned_and_the_engine_carries_on(start):
    world = start("full", copy_steps=15)
    request = world.submit("running", ask(50, output_tokens=30))
    world.step()
    with pytest.raises(RuntimeError, match="Failed to reset KV cache"):
        world.scheduler.reset_prefix_cache(reset_running_requests=True)
    world.drain()
    assert request.num_output_tokens == 30
    assert world.serve(ask(50)) == 48


@pytest.mark.parametrize("place", ["first", "second"])
def test_inside_multi_connector(start, place):
    world = start("mamba", "full", multi=place, copy_steps=1)
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 48]
    world.fates["load"].append("fail")
    world.serve(ask(50))
    assert not world.errors


def test_load_is_not_offered_again_after_another_connectors_has_failed(start):
    world = start("full", multi="first", device_blocks=21)
    stored(world, ask(120))
    world.fates["load"].append("fail")
    request = world.submit("large", ask(120))
    world.drain()
    assert request.status == RequestStatus.FINISHED_LENGTH_CAPPED


def test_load_that_cannot_fit_beside_a_failed_ones_reservation_is_computed(start):
    settings = {"weights_are_fixed": True, "lookup_timeout_s": 0.3}  # It outlasts a late load.
    world = start("full", device_blocks=21, priority=True, settings=settings)
    stored(world, ask(120), ask(120, seed=1))
    world.fates["load"].append("late")
    requests = [world.submit("fails", ask(120), urgency=1)]
    world.step()
    requests.append(world.submit("overtakes", ask(120, seed=1), urgency=0))
    world.drain()
    assert {request.status for request in requests} == {RequestStatus.FINISHED_LENGTH_CAPPED}


def test_load_that_leaves_no_room_for_drafts_is_computed(start):
    world = start("full", device_blocks=21, drafts=8)
    assert [world.serve(ask(154, output_tokens=1)) for _ in range(2)] == [0, 0]
    assert world.total("missed_tokens/too_slow") == 152
