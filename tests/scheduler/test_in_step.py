"""With `sync_load_budget_bytes`, a small hit loads within the step that needs it."""

import pytest

from ..simulation.scenario import Group
from ..simulation.scripts import ask

BLOCK_BYTES = 64


def first_step(world, *scripts):
    """Store the scripts, send them again together, and return what the first step computes."""
    for script in scripts:
        world.serve(script)
    world.reset_and_check()
    requests = [world.submit(str(number), script) for number, script in enumerate(scripts)]
    output = world.scheduler.schedule()
    world._dispatch(output)
    world._collect()
    world.drain()
    assert [world.hits[request] for request in requests] == [48] * len(scripts)
    return output.num_scheduled_tokens


@pytest.mark.parametrize("ranks", [{}, {"tp": 2}, {"pp": 2}, {"async_scheduling": True}], ids=str)
@pytest.mark.parametrize("groups", [("full",), ("window", "full"), ("chunked", "full")], ids=str)
def test_request_runs_in_the_step_of_its_load(start, groups, ranks):
    world = start(*groups, settings={"sync_load_budget_bytes": "1MiB"}, **ranks)
    assert first_step(world, ask(50)) == {"0": 2}
    assert world.total("load_bytes") >= 6 * BLOCK_BYTES


@pytest.mark.parametrize(("blocks", "running"), [(0, 0), (5, 0), (6, 1), (11, 1), (12, 2)])
def test_budget_is_for_each_step_and_rank(start, blocks, running):
    world = start("full", tp=2, settings={"sync_load_budget_bytes": blocks * BLOCK_BYTES})
    assert len(first_step(world, ask(50), ask(50, 1), ask(50, 2))) == running


@pytest.mark.parametrize("groups", [("full",), ("window", "full")], ids=str)
def test_failed_load_is_repeated_before_the_model_reads(start, logged, groups):
    world = start(*groups, settings={"sync_load_budget_bytes": "1MiB"})
    world.fates["load"].append("fail")
    assert first_step(world, ask(50)) == {"0": 2}  # The stand-in model checks every page.
    assert "repeated with plain torch copies" in logged[-1]


def test_mamba_loads_stay_asynchronous(start):
    world = start(Group("mamba", 8), "full", settings={"sync_load_budget_bytes": "1MiB"})
    assert first_step(world, ask(50)) == {}
