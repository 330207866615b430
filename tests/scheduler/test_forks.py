"""A chat whose answers are rewritten forks at every turn."""

import pytest

from vllm_kv_offload_plugin.cache.prefixes import dead_ends

from ..simulation.model import Script
from ..simulation.scripts import text

CHUNK, KEPT, TURNS = 8, 2, 18


@pytest.fixture(autouse=True)
def short_paths(monkeypatch):
    monkeypatch.setattr(dead_ends, "_FORKS_KEPT", KEPT)


def turn(number):
    """The next turn has its prompt, and not its answer."""
    prompt = text(TURNS * CHUNK)[: number * CHUNK]
    return Script(prompt + text(CHUNK + 1, f"dropped {number}"), 1)


def depth(world):
    runs = world.halves[0]._ram._cache.index.root.descendants()
    return max(len(run.path()) for run in runs)


def chat(world, turns):
    for number in turns:
        world.submit(f"turn {number}", turn(number))
        world.drain()


@pytest.mark.parametrize("spill", [True, False])
@pytest.mark.parametrize("groups", [["full"], ["window", "full"], ["mamba", "full"]], ids="+".join)
def test_path_of_a_turn_does_not_grow_with_the_forks_behind_it(start, groups, spill):
    world = start(*groups, settings={"spill": spill})
    chat(world, range(1, TURNS + 1))
    assert depth(world) <= 2 * KEPT + 5
    assert world.reset()
    assert world.serve(turn(TURNS)) == (TURNS + 1) * CHUNK


def test_first_forks_latest_forks_and_reused_ones_stay(start):
    world = start("full")
    chat(world, range(1, 8))
    world.serve(turn(6))
    chat(world, range(8, TURNS + 1))
    hits = {}
    for number in (1, 6, 9, TURNS - 1):
        assert world.reset()
        hits[number] = world.serve(turn(number)) // CHUNK - number
    assert hits == {1: 1, 6: 1, 9: 0, TURNS - 1: 1}
