"""Ways in which connectors have run without a fault, and been of no use."""

import pytest

from vllm_kv_offload_plugin.logs import ThrottledWarning
from vllm_kv_offload_plugin.scheduler import params as request_params

from ..cache.invariants import stored_frames, unresumable_runs
from ..simulation.model import Script
from ..simulation.scenario import Group
from ..simulation.scripts import ask, next_turn, text


@pytest.mark.parametrize("widths", [(500, 3), (30, 37), (3, 101)])
def test_full_pool_of_unequal_pages_is_nearly_all_kv(start, widths):
    groups = [Group("mamba", 8, 2 * widths[0]), Group("full", 8, widths[1])]
    sizes = [8 * group.words for group in groups]
    budget = 40 * (sizes[0] + 2 * sizes[1])
    world = start(*groups, settings={"cpu_bytes_to_use": budget})
    for seed in range(100):
        world.serve(ask(9 + seed % 3 * 8, seed))
    cache = world.halves[0]._ram._cache
    blocks = [stored_frames(cache, g) // cache.units[g].block_frames for g in range(2)]
    assert world.total("cpu_chunk_evictions/false") > 0
    assert blocks[0] * sizes[0] + blocks[1] * sizes[1] >= 0.95 * budget


@pytest.mark.parametrize("kind", ["window", "mamba"])
def test_hybrid_with_eagle_hits(start, kind):
    world = start(kind, Group("full", 8, draft=True), drafts=3, lookahead=1)
    for length, loaded in ((48, 40), (49, 48), (50, 48)):
        assert [world.serve(ask(length, seed=length)) for _ in range(2)] == [0, loaded]


@pytest.mark.parametrize("policy", ["lru", "arc"])
@pytest.mark.parametrize("kind", ["window", "mamba"])
def test_many_short_and_few_long_chats_leave_nothing_unresumable(start, kind, policy):
    world = start(kind, "full", host_tokens=220, settings={"eviction_policy": policy})
    for seed in range(30):
        first = ask(110 if seed % 10 == 0 else 12, seed, output_tokens=10)
        world.serve(first)
        assert world.serve(next_turn(first)) == (first.prompt_length + 9) // 8 * 8
        assert not unresumable_runs(world.halves[0]._ram._cache)
    assert world.total("cpu_chunk_evictions/false") > 0


@pytest.mark.parametrize("groups", [("full",), ("window", "full"), ("mamba", "full")], ids="+".join)
def test_fifty_requests_on_one_prefix_load_it_once(start, groups):
    world = start(*groups, copy_steps=3, max_running=64, batch_tokens=2048)
    world.serve(Script([*text(96), 5], 1))
    assert world.reset()
    crowd = [world.submit(str(n), Script(text(96) + text(12, n + 1), 5)) for n in range(50)]
    world.run_until(lambda: any(request.num_output_tokens for request in crowd))
    world.step()
    assert all(request.num_output_tokens for request in crowd)
    assert sum(world.hits[request] for request in crowd) == 96
    assert all(request.num_computed_tokens > 96 for request in crowd)


def test_offload_prompt_only(start):
    world = start("window", "full", settings={"offload_prompt_only": True})
    first = ask(20, output_tokens=30)
    world.serve(first)
    assert world.serve(next_turn(first)) == 16


@pytest.mark.parametrize("kind", ["full", "window", "mamba"])
def test_store_threshold(start, kind):
    world = start(kind, settings={"store_threshold": 2})
    assert [world.serve(ask(length)) for length in (50, 70, 90, 90)] == [0, 0, 48, 64]


def test_prefix_that_is_hot_on_the_device_is_stored_too(start):
    world = start("mamba", "full")
    world.submit("unstored", ask(50), max_offload_tokens=0)
    world.drain()
    world.submit("device hit", ask(50))
    assert world.serve(ask(50)) == 48


def test_limits_of_one_request(start):
    world = start("full")
    world.serve(ask(90), max_offload_tokens=70)
    assert world.serve(ask(90), max_load_tokens=30, max_offload_tokens=0) == 24
    assert world.serve(ask(90), max_load_tokens=2**64 - 1) == 64


def test_nonsense_limits_are_ignored_and_logged_at_a_bounded_rate(start, logged, mocker):
    mocker.patch.object(request_params, "_warn", ThrottledWarning())
    world = start("full")
    world.serve(ask(50))
    for value in ("x" * 10_000, -1, 1.5, True, [], {}, float("nan")):
        assert world.serve(ask(50), max_load_tokens=value, max_offload_tokens=value) == 48
    (warning,) = [message for message in logged if "Ignoring" in message]
    assert "max_load_tokens" in warning and len(warning) < 200


@pytest.mark.parametrize("params", ["text", 5, ["max_load_tokens"]])
def test_params_that_are_no_object_are_ignored(mocker, params):
    request = mocker.Mock(kv_transfer_params=params, cache_salt=None)
    context = request_params.context_of(request, (0, 0), None, 0)
    assert context.kv_transfer_params == {}


def test_request_that_may_not_read_external_kv_gets_none(start):
    world = start("full")
    world.serve(ask(50))
    world.reset_and_check()
    request = world.submit("logprobs", ask(50))
    request.prefix_cache_hit_limit = 0
    assert world.scheduler.connector.get_num_new_matched_tokens(request, 0) == (0, False)


@pytest.mark.parametrize(("tight_share", "stores"), [(0.1, 2), (1, 18)])
def test_answer_is_stored_in_one_batch_unless_preemption_is_near(
    start, mocker, tight_share, stores
):
    mocker.patch("vllm_kv_offload_plugin.scheduler.moving.stores._TIGHT_SHARE", tight_share)
    world = start("full")
    first = ask(9, output_tokens=140)
    world.submit("first", first)
    world.generate()
    assert len(world.metrics["vllm:kv_offload_store_size"]) == stores
    assert world.serve(next_turn(first)) == 144
