"""What we assume of vLLM beyond its connector interface. These fail when a release changes it."""

import inspect
import re
from pathlib import Path

import pytest
import vllm
from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.output import KVConnectorBlockState

from vllm_kv_offload_plugin.vllm import internals, protocols, reuse

from ..simulation.scripts import ask

SOURCE = Path(vllm.__file__).parent


def test_vllms_objects_have_all_that_our_protocols_name(start):
    world = start("window", "full")
    request = world.submit("request", ask(50))
    step, device = world.scheduler.schedule(), world.scheduler.kv_cache_manager
    world._dispatch(step)
    real = {
        protocols.Request: request,
        protocols.Lora: LoRARequest("name", 1, "/path"),
        protocols.Block: world.pool.blocks[1],
        protocols.BlockPool: world.pool,
        protocols.Coordinator: device.coordinator,
        protocols.DeviceCache: device,
        protocols.Step: step,
        protocols.BlockState: KVConnectorBlockState(set(), None, {}),
        protocols.NewRequest: step.scheduled_new_reqs[0],
        protocols.RunningRequests: step.scheduled_cached_reqs,
    }
    ours = {
        c for c in vars(protocols).values() if getattr(c, "__module__", "") == protocols.__name__
    }
    assert ours == real.keys()
    for protocol, instance in real.items():
        names = {*inspect.get_annotations(protocol), *(n for n in vars(protocol) if n[0] != "_")}
        assert [name for name in names if not hasattr(instance, name)] == []
    assert {"RUNNING", "WAITING", "PREEMPTED"} <= type(request.status).__members__.keys()


def test_waiting_request_can_be_failed_as_by_a_bad_grammar(start):
    world = start("full")
    victim, other = world.submit("victim", ask(50)), world.submit("other", ask(50, 1))
    internals.fail_waiting_request(victim, "the reason")
    world.drain()
    assert (world.errors.pop(), victim.num_output_tokens, other.num_output_tokens) == (
        "victim",
        0,
        2,
    )


def test_gpu_runner_is_among_the_callers_that_register_the_caches():
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    callers = [
        method
        for _, method in inspect.getmembers(GPUModelRunner, inspect.isfunction)
        if "get_kv_connector(" in inspect.getsource(method)
    ]
    assert callers and all("self" in inspect.signature(m).parameters for m in callers)
    runner = object.__new__(GPUModelRunner)
    assert (lambda self: internals.find_model_runner())(runner) is runner


@pytest.mark.parametrize("file", ["attention.py", "mla_attention.py"])
def test_backends_on_which_batch_invariance_forbids_reuse(file):
    source = (SOURCE / "model_executor/layers/attention" / file).read_text()
    condition = re.search(
        r"enable_prefix_caching\s+and envs.VLLM_BATCH_INVARIANT(.*?)\):", source, re.S
    )
    named = set(re.findall(r'attn_backend.get_name\(\) == "(\w+)"', condition[1]))
    assert named == reuse._NOT_BATCH_INVARIANT_ON_A_HIT


@pytest.mark.parametrize("role", ["kv_producer", "kv_both"])
def test_vllm_is_told_that_loads_wait_for_the_devices_work(start, role):
    scheduler = start("full", kv_role=role, async_scheduling=True).scheduler
    assert scheduler.connector.has_unordered_loads is False
    assert scheduler.defer_block_free == (role == "kv_both")
