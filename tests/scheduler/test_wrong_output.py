"""Ways in which connectors have served wrong KV. The stand-in model checks every page read."""

import pytest

from vllm_kv_offload_plugin.vllm import compat

from ..simulation.model import Script
from ..simulation.scenario import Group
from ..simulation.scripts import ask, next_turn, text

MODELS = [("full",), ("mla", "ring"), ("window", "full"), ("chunked", "full"), ("mamba", "full")]
every_model = pytest.mark.parametrize("groups", MODELS, ids="+".join)


@every_model
@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.slow
def test_slow_stores_under_preemption_and_sliding_windows(start, groups, async_scheduling):
    world = start(*groups, device_blocks=34, copy_steps=8, async_scheduling=async_scheduling)
    scripts = [Script(text(32, n % 5) + text(n + 1, n + 9), 40) for n in range(20)]
    for round_ in range(3):
        for n, script in enumerate(scripts):
            world.submit(f"{round_} {n}", script)
        world.drain()
    assert world.reached["preemption"] > 0
    for script in scripts:  # The first may miss, if every store of it was voided.
        assert max(world.serve(script) for _ in range(2)) >= 32
    assert sum(world.hits.values()) > 2 * 20 * 32


def test_blocks_of_a_step_that_priority_withdrew_are_not_hit_or_stored(start):
    world = start("full", priority=True, device_blocks=15, batch_tokens=64)
    world.scheduler.scheduler_config.long_prefill_token_threshold = 24
    humble = ask(90)
    world.submit("bystander", ask(1, seed=2, output_tokens=6))
    world.submit("humble", humble, urgency=2)
    world.step()
    world.step()
    # It needs a second block just after the humble one's last prefill step has been scheduled.
    world.submit("urgent", ask(8, seed=1, output_tokens=3))
    world.drain()
    assert world.reached["preemption"] > 0
    assert world.serve(humble) == 88


def test_store_is_kept_only_up_to_its_first_reused_block(start):
    world = start("full", device_blocks=21, prefix_caching=False, copy_steps=15)
    first = ask(150, output_tokens=1)
    world.submit("first", first)
    world.submit("second", ask(150, seed=1), max_offload_tokens=0)
    world.drain()
    assert world.total("store_voided_blocks") == 17
    assert world.serve(first) == 8


@every_model
def test_block_that_the_last_token_fills_is_not_stored(start, groups):
    world = start(*groups)
    first = ask(20, output_tokens=20)
    world.serve(first)
    assert world.serve(next_turn(first)) == 32


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_rejected_drafts_are_not_stored(start, async_scheduling):
    world = start("full", drafts=3, async_scheduling=async_scheduling)
    for output_tokens in range(17, 27):
        first = ask(20, seed=output_tokens, output_tokens=output_tokens)
        world.serve(first)
        assert world.serve(next_turn(first)) == (19 + output_tokens) // 8 * 8
    assert world.model.rejected_drafts > 0


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize("blocks_per_chunk", [1, 4])
def test_mamba_prompts_around_a_chunk_boundary(start, blocks_per_chunk, checkpoints):
    settings = {"blocks_per_chunk": blocks_per_chunk}
    world = start("mamba", "full", settings=settings, checkpoints=checkpoints)
    below = 64 - 8 * blocks_per_chunk
    for length, loaded in ((63, below), (64, below), (65, 64)):
        assert [world.serve(ask(length, seed=length)) for _ in range(2)] == [0, loaded]


@pytest.mark.skipif(compat.RELEASE == "0.34", reason="it keeps no answer's state with drafts")
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_mamba_states_with_drafts_over_several_boundaries(start, async_scheduling):
    world = start("mamba", "full", drafts=3, async_scheduling=async_scheduling)
    for output_tokens in range(14, 30):
        first = ask(20, seed=output_tokens, output_tokens=output_tokens)
        world.serve(first)
        assert world.serve(next_turn(first)) == (19 + output_tokens) // 8 * 8


def test_every_buffer_of_a_group_is_restored(start):
    world = start(Group("mla", 8, width=5, layers=(2,)), Group("full", 4, layers=(2,)))
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 48]


def test_other_salt_lora_or_lora_path_misses(start):
    world = start("full")
    for expected in (0, 48):
        assert [world.serve(ask(50, identity=n)) for n in range(4)] == [expected] * 4


@every_model
def test_nothing_from_before_a_reset_is_served(start, groups):
    world = start(*groups, copy_steps=8, served=False)
    world.serve(ask(50))
    world.fates["store"].append("late")
    world.submit("in flight", ask(50, seed=1))
    world.generate()
    assert world.halves[0].is_busy
    assert world.reset(connector=True)
    assert [world.serve(ask(50, seed)) for seed in (0, 1, 0)] == [0, 0, 48]


def test_request_that_runs_through_a_reset_stores_nothing_after_it(start):
    world = start("full")
    script = ask(50, output_tokens=40)
    request = world.submit("running", script)
    world.run_until(lambda: request.num_output_tokens > 5)
    assert not world.reset(connector=True)  # The device refuses, but RAM is emptied.
    later = world.submit("later", ask(50), max_offload_tokens=0)
    world.step()
    tables = [
        world.scheduler.kv_cache_manager.get_block_ids(r.request_id) for r in (request, later)
    ]
    assert not set(tables[0][0]) & set(tables[1][0]), "it hit on the old KV, and might store that"
    assert world.serve(next_turn(script)) == 0


def test_hit_that_vllm_shortens_to_no_resume_point_is_recomputed(start, mocker):
    world = start("mamba", "full")
    world.serve(ask(50))
    lookup = world.scheduler.connector.get_num_new_matched_tokens
    shorten = mocker.patch.object(world.scheduler.connector, "get_num_new_matched_tokens")
    shorten.side_effect = lambda *args: (16, True) if (found := lookup(*args))[0] else found
    world.serve(ask(50))
    assert world.total("load_failures") == 1
    mocker.stopall()
    assert world.serve(ask(50)) == 48


def test_request_aborted_while_loading_stores_nothing_from_its_blocks(start):
    world = start("full", prefix_caching=False)
    world.serve(ask(50))
    world.fates["load"] += ["fail", "never"]  # The first drops the entry that the second reads.
    for name in ("failing", "aborted"):
        world.submit(name, ask(50), **({"max_offload_tokens": 0} if name == "failing" else {}))
    world.run_until(lambda: world.total("load_failures"))
    world.abort("aborted")
    world.drain()
    assert world.moved_blocks["store"] == 6
