"""A spec's managers decide on all that enters or leaves RAM."""

from vllm_kv_offload_plugin import OffloadingManager, Purpose

from ..simulation.copies import SimulatedSpec
from ..simulation.scripts import ask
from .test_tiers import calls, from_tiers


def use(mocker, manager_class):
    mocker.patch.object(SimulatedSpec, "create_manager", staticmethod(manager_class))


def test_example_manager_governs_stores_and_tier_reads(start, mocker):
    from acme_kv.manager import InteractiveOnly

    use(mocker, InteractiveOnly)
    world = start("window", "full", tiers=[{}], settings={"lookup_timeout_s": 1})
    world.serve(ask(50), tenant="batch")
    assert not world.moved_blocks and not world.stores[0]
    world.serve(ask(50))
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
    world.serve(ask(50), tenant="writer")
    assert from_tiers(world, ask(50), tenant="reader") == 48
    contexts = [call.args[1] for call in spies["touch"].call_args_list]
    assert [call.args[0] for call in spies["request_finished"].call_args_list] == contexts
    writer, reader = contexts
    seen = {
        (name, call.args[2], call.kwargs.get("purpose"))
        for name in ("prepare_load", "prepare_store")
        for call in spies[name].call_args_list
    }
    assert seen == {
        ("prepare_store", writer, None),
        ("prepare_load", writer, Purpose.TIER_WRITE),
        ("prepare_store", reader, Purpose.TIER_READ),
        ("prepare_load", reader, None),
        ("prepare_store", reader, None),
        ("prepare_load", reader, Purpose.TIER_WRITE),
    }


def test_manager_that_knows_no_purpose_is_called_only_while_its_request_runs(start, mocker):
    running, loads = set(), []

    class FirstRelease(OffloadingManager):
        def touch(self, keys, context):
            running.add(context)
            return super().touch(keys, context)

        def prepare_load(self, keys, blocks, context):
            loads.append(context in running)
            return super().prepare_load(keys, blocks, context)

        def prepare_store(self, keys, blocks, context, *, lasting=True):
            assert context in running
            return super().prepare_store(keys, blocks, context, lasting=lasting)

        def request_finished(self, context):
            running.remove(context)
            super().request_finished(context)

    use(mocker, FirstRelease)
    world = start("full", tiers=[{}], settings={"sync_load_budget_bytes": "1GiB"})
    world.serve(ask(50))
    assert (from_tiers(world, ask(50)), loads) == (48, [True])
