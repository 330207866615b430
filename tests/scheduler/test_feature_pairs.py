"""Each feature still does its work beside each of the others."""

from itertools import combinations, count
from typing import NamedTuple

import pytest

from vllm_kv_offload_plugin import OffloadingManager, Purpose
from vllm_kv_offload_plugin.vllm import compat

from ..simulation.copies import SimulatedSpec
from ..simulation.scenario import Group
from ..simulation.scripts import ask

BLOCK_BYTES, RAM_BLOCKS = 64, 19
_seeds = count()


class OwnManager(OffloadingManager):
    def admit(self, keys, context, *, purpose=Purpose.DEVICE):
        return 0 if context.tenant == "batch" else super().admit(keys, context, purpose=purpose)

    def prepare_load(self, keys, blocks, context, *, purpose=Purpose.DEVICE):
        return super().prepare_load(keys, blocks, context, purpose=purpose)


def send(world, script, **params):
    """Returns the tokens that were loaded. The device keeps what it has."""
    request = world.submit(str(len(world.requests)), script, **params)
    world.drain()
    return world.hits[request]


def offer(world, length=17, **params):
    """A new prompt, twice, so that it passes a reuse filter too."""
    script = ask(length, next(_seeds), 1)
    for _ in range(2):
        send(world, script, **params)
    return script


def from_ram(world, script, **params):
    """On a wiped device. The stand-in model checks every page that is loaded."""
    return world.serve(script, kv_load_tiers=[], max_offload_tokens=0, **params)


def flood_until_the_device_drops(world, script):
    probe = world.submit("probe", script)
    world.abort("probe")
    while world.scheduler.kv_cache_manager.get_num_cached_tokens(probe):
        offer(world)


def spills(world):
    for _ in range(30):
        offer(world)
    spilled = offer(world)
    flood_until_the_device_drops(world, spilled)
    assert send(world, spilled, kv_load_tiers=[]) == 16
    assert from_ram(world, offer(world)) == 0, "it was stored early, and not left to the device"


def tier(world, length=33):
    script = offer(world, length)
    assert world.reset(connector=True, new_weights=False)
    assert world.serve(script) == length - 1


def long_prompts(world):
    tier(world, length=153)
    assert world.total("cpu_capacity_tokens") < 152


def quotas(world):
    protected = offer(world, tenant="paying")
    for _ in range(30):
        offer(world)
    assert from_ram(world, protected, tenant="paying") == 16


def reuse_filter(world):
    script = ask(17, next(_seeds), 1)
    assert [world.serve(script) for _ in range(3)] == [0, 0, 16]


def own_manager(world):
    assert [world.serve(offer(world, tenant=name)) for name in ("batch", "chat")] == [0, 16]


def loads_in_step(world):
    script, before = offer(world), world.reached["load within its step"]
    assert (from_ram(world, script), world.reached["load within its step"]) == (16, before + 1)


def hybrid(world):
    assert from_ram(world, offer(world, 41)) == 40


def tails(world):
    script = ask(21, next(_seeds), 1)
    assert [world.serve(script) for _ in range(3)][-1] == 20


class Feature(NamedTuple):
    check: object
    settings: dict = {}  # noqa: RUF012
    options: dict = {}  # noqa: RUF012


FEATURES = {
    "spills": Feature(spills),
    "tier": Feature(tier, options={"tiers": [{}]}),
    "long prompts": Feature(long_prompts, options={"tiers": [{}]}),
    "quotas": Feature(quotas, {"tenant_quotas": {"paying": 6 * BLOCK_BYTES}}),
    "reuse filter": Feature(reuse_filter, {"store_threshold": 2}),
    "own manager": Feature(own_manager),
    "loads in step": Feature(loads_in_step, {"sync_load_budget_bytes": "1MiB"}),
    "window": Feature(hybrid, options={"groups": ["window", "full"]}),
    "tails": Feature(tails, options={"groups": [Group("mamba", 8, 8), "full"], "match_unit": 2}),
}
# These are two models, and vLLM reads a Mamba state before a connector could load it.
_IMPOSSIBLE = [("window", "tails"), ("loads in step", "tails")]


@pytest.mark.parametrize(
    "names", [pair for pair in combinations(FEATURES, 2) if pair not in _IMPOSSIBLE], ids=" + ".join
)
def test_both_do_their_work(start, mocker, names):
    if "spills" in names and compat.RELEASE == "0.34":
        pytest.skip("it can't order its free blocks")
    if "own manager" in names:
        mocker.patch.object(SimulatedSpec, "create_manager", staticmethod(OwnManager))
    first, second = (FEATURES[name] for name in names)
    options = first.options | second.options
    groups = options.pop("groups", ["full"])
    ram, device = RAM_BLOCKS, 28
    if len(groups) > 1:
        # Windows and states wait in RAM until the rest of their prompts is spilled.
        ram, device = (90, 40) if "spills" in names else (RAM_BLOCKS, 50)
    settings = {"cpu_bytes_to_use": ram * BLOCK_BYTES, "eviction_policy": "lru"}
    settings |= {"lookup_timeout_s": 1, "transfer_timeout_s": 9} | first.settings | second.settings
    world = start(*groups, device_blocks=device, max_running=1, settings=settings, **options)
    for feature in (first, second):
        assert world.reset(connector=True, new_weights=False)
        feature.check(world)
