"""A spec's managers decide on all that enters or leaves RAM."""

import pytest

from vllm_kv_offload_plugin import ConfigError, OffloadingManager, Purpose

from ..simulation.copies import SimulatedSpec
from ..simulation.scripts import ask
from .test_in_step import first_step
from .test_tiers import calls, from_tiers


def use(mocker, manager_class):
    mocker.patch.object(SimulatedSpec, "create_manager", staticmethod(manager_class))


def test_example_manager_governs_stores_and_tier_reads(start, mocker):
    from acme_kv.manager import InteractiveOnly

    use(mocker, InteractiveOnly)
    world = start("window", "full", tiers=[{}], settings={"lookup_timeout_s": 1})
    world.serve(ask(50), tenant="batch")
    assert not world.moved_blocks and not world.stores[0]
    world.serve(ask(50), tenant="chat")
    assert from_tiers(world, ask(50), tenant="batch") == 0
    assert not calls(world, "read")
    assert from_tiers(world, ask(50), tenant="chat") == 48


def test_manager_can_replace_the_reuse_filter(start, mocker):
    class AdmitsAll(OffloadingManager):
        def admit(self, keys, context, *, purpose=Purpose.DEVICE):
            return 1000

    use(mocker, AdmitsAll)
    world = start("mamba", "full", settings={"store_threshold": 2})
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 48]


def test_tier_traffic_comes_with_the_requests_own_context(start, mocker):
    world = start("full", tiers=[{}])
    (manager,) = world.halves[0]._ram.managers
    names = ("touch", "prepare_load", "prepare_store", "request_finished")
    spies = {name: mocker.spy(manager, name) for name in names}
    world.serve(ask(50))
    assert from_tiers(world, ask(50)) == 48
    contexts = [call.args[1] for call in spies["touch"].call_args_list]
    assert [call.args[0] for call in spies["request_finished"].call_args_list] == contexts
    writer, reader = contexts
    seen = {
        (name, call.args[2], call.kwargs.get("purpose"))
        for name in ("prepare_load", "prepare_store")
        for call in spies[name].call_args_list
    }
    assert seen == {
        ("prepare_store", writer, Purpose.DEVICE),
        ("prepare_load", writer, Purpose.TIER_WRITE),
        ("prepare_store", reader, Purpose.TIER_READ),
        ("prepare_load", reader, Purpose.DEVICE),
        ("prepare_store", reader, Purpose.DEVICE),
        ("prepare_load", reader, Purpose.TIER_WRITE),
    }


def test_manager_that_knows_no_purpose_is_refused_with_the_fix(start, mocker):
    class Older(OffloadingManager):
        def prepare_load(self, keys, blocks, context):
            return super().prepare_load(keys, blocks, context)

    use(mocker, Older)
    with pytest.raises(ConfigError, match=r"Older.prepare_load must take .* `purpose`"):
        start("full")


def test_manager_is_asked_for_every_slot_in_transit(start, mocker):
    purposes = []

    class Counting(OffloadingManager):
        def take_slots(self, blocks, context, *, purpose):
            slots = super().take_slots(blocks, context, purpose=purpose)
            purposes.extend([purpose] * len(slots.blocks if slots else ()))
            return slots

    use(mocker, Counting)
    world = start("full", host_tokens=56, tiers=[{}], settings={"lookup_timeout_s": 1})
    world.serve(ask(133))
    assert from_tiers(world, ask(133), max_offload_tokens=0) == 128
    in_ram = world.total("cpu_capacity_tokens") // 8
    assert purposes == [Purpose.TIER_WRITE] * (16 - in_ram) + [Purpose.TIER_READ] * 16


def test_load_that_a_manager_refuses_is_a_miss_even_within_the_step(start, mocker):
    class Refuses(OffloadingManager):
        def prepare_load(self, keys, blocks, context, *, purpose=Purpose.DEVICE):
            if context.tenant != "refused":
                return super().prepare_load(keys, blocks, context, purpose=purpose)
            return None

    use(mocker, Refuses)
    world = start("full", settings={"sync_load_budget_bytes": "1MiB"})
    assert first_step(world, ask(50)) == {"0": 2}
    world.serve(ask(50), tenant="refused")  # The stand-in model checks every page.
    assert (world.total("load_failures"), world.total("missed_tokens/tier_fault")) == (1, 48)
