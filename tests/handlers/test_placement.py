import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from vllm_kv_offload_plugin.handlers import numa
from vllm_kv_offload_plugin.handlers import pool as host_pool
from vllm_kv_offload_plugin.handlers.placement import Placement
from vllm_kv_offload_plugin.handlers.pool import HostPool


@pytest.mark.parametrize(
    ("listed", "allowed", "expected"),
    [
        ("4-6,12\n", range(16), {4, 5, 6, 12}),
        ("4-6,12\n", range(6), {4, 5}),
        ("4-6,12\n", range(2), {0, 1}),  # The operator has bound the worker elsewhere.
        ("\n", range(2), {0, 1}),
        (None, range(2), {0, 1}),
    ],
)
def test_cpus_near_a_gpu(tmp_path, mocker, listed, allowed, expected):
    if listed:
        (tmp_path / "0001:c1:00.0").mkdir()
        (tmp_path / "0001:c1:00.0/local_cpulist").write_text(listed)
    gpu = SimpleNamespace(pci_domain_id=1, pci_bus_id=193, pci_device_id=0)
    mocker.patch.object(torch.cuda, "get_device_properties", return_value=gpu)
    mocker.patch.object(os, "sched_getaffinity", return_value=set(allowed))
    mocker.patch.object(numa, "_PCI_DEVICES", tmp_path)
    assert numa.cpus_near(torch.device("cuda", 1)) == expected


def test_pages_are_claimed_side_by_side_on_the_given_cpus(mocker):
    mocker.patch.object(host_pool, "_CLAIM_BYTES", 8192)
    together, bindings = threading.Barrier(2, timeout=30), []

    def bind(thread, cpus):
        bindings.append((threading.current_thread() is threading.main_thread(), cpus))
        together.wait()

    mocker.patch.object(os, "sched_setaffinity", bind)
    pool = HostPool(4, 4096, [1])
    pool.array[:] = 1
    Placement({8, 9}).claim_start(pool)
    assert bindings == [(False, {8, 9})] * 2
    assert not pool.array[::4096].any()


@pytest.mark.parametrize("defers", [False, True])
@pytest.mark.parametrize("sharers", [1, 3, 8])
def test_sharers_claim_each_page_once_between_them(mocker, sharers, defers):
    mocker.patch.multiple(host_pool, DEFERRED_SPAN_BYTES=8192, _START_BYTES=20_000)
    pool = HostPool(101, 1536, [1], defers=defers)
    claims = []
    for position in range(sharers):
        pool.array[:] = 1
        placement = Placement((), position, sharers)
        placement.claim_start(pool)
        own, others = placement.deferred_spans(pool)
        for span in own:
            pool.populate(span)
        claims.append(pool.array[::4096] == 0)
        assert sorted(own + others, key=min) == pool.deferred_spans
    assert (np.sum(claims, axis=0) == 1).all()
    assert np.sum(claims, axis=1).max() <= len(claims[0]) / sharers + 4
