"""A window drafter's KV is needed only for the last window of a request."""

import pytest

from vllm_kv_offload_plugin.vllm import compat

from ..simulation.model import Script
from ..simulation.scripts import ask, next_turn, text
from .test_tiers import from_tiers

pytestmark = pytest.mark.skipif(compat.RELEASE == "0.34", reason="it has no such group")


@pytest.mark.parametrize("tiers", [[], [{}], [{"tokens": 32}]], ids=str)
def test_prompts_that_share_a_prefix_hit(start, tiers):
    world = start("drafter", "full", tiers=tiers, settings={"lookup_timeout_s": 1})
    serve = (lambda script: from_tiers(world, script)) if tiers else world.serve
    world.serve(Script(text(64) + text(50, "first"), 2))
    assert serve(Script(text(64) + text(50, "second"), 2)) == 64


@pytest.mark.parametrize("tiers", [[], [{}]], ids=str)
@pytest.mark.parametrize("target", [("full",), ("mamba", "full")], ids=str)
def test_same_prompt_and_next_turn_get_the_drafters_window_too(start, tiers, target):
    world = start("drafter", *target, tiers=tiers, settings={"lookup_timeout_s": 1})
    serve = (lambda script: from_tiers(world, script)) if tiers else world.serve
    first = ask(79, output_tokens=20)
    world.serve(first)
    assert (serve(first), serve(next_turn(first))) == (72, 96)


def test_hit_ends_a_window_early_where_the_drafters_kv_was_never_computed(start):
    world = start("drafter", "full")
    world.serve(ask(140))
    assert world.serve(Script(text(64) + text(3, "short"), 2)) == 48


def test_blocks_that_were_not_loaded_do_not_reach_the_devices_cache(start):
    world = start("drafter", "full", dense_retention=True)
    world.serve(Script(text(64) + text(50, "first"), 2))
    assert world.serve(Script(text(64) + text(50, "second"), 2)) == 64
    world.submit("short", Script(text(64) + text(1, "third"), 2), max_load_tokens=0)
    world.drain()  # The stand-in model checks every page that it reads.
    assert world.requests["short"].num_output_tokens == 2
