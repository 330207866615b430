"""How a worker starts its tiers, and what it says of them."""

import threading
from types import SimpleNamespace

import pytest

from vllm_kv_offload_plugin.cache.keys import Keys
from vllm_kv_offload_plugin.config import Settings
from vllm_kv_offload_plugin.jobs import JobEnd
from vllm_kv_offload_plugin.storage.runner import TierRunner
from vllm_kv_offload_plugin.storage.work import Lane, Search
from vllm_kv_offload_plugin.tiering.tasks import Probe, TierOrder
from vllm_kv_offload_plugin.worker.tiers import TierWorker

from ..servers import wait_until
from .requests import LAYOUT, DictTier


@pytest.mark.parametrize(("access_mode", "lookups"), [("readwrite", 1), ("write", 0)])
def test_tier_is_open_and_has_answered_when_the_start_goes_on(mocker, access_mode, lookups):
    tier = DictTier(access_mode=access_mode)
    opened, asked = mocker.spy(tier, "open"), mocker.spy(tier, "contains")
    runner = TierRunner(tier, "1:dict", lambda: 0.0)
    runner.open()
    assert (opened.call_count, asked.call_count) == (1, lookups)
    runner.close(0)


@pytest.mark.parametrize(("first_takes_s", "hits"), [(3, True), (5, False)])
def test_only_the_first_probe_may_take_longer_than_its_timeout(first_takes_s, hits):
    clock = SimpleNamespace(now=0.0)
    runner = TierRunner(DictTier(), "1:dict", lambda: clock.now)
    runner.open()

    def is_answered(job_id, seconds):
        running, answered = threading.Event(), threading.Event()
        runner.submit(job_id, Lane.PROBE, lambda *_: (running.set(), answered.wait()), 0.5)
        running.wait()
        clock.now += seconds
        reports = list(runner.poll())
        answered.set()
        wait_until(lambda: reports.extend(runner.poll()) or reports)
        return reports[0].end is JobEnd.DONE

    assert is_answered(1, first_takes_s) == hits
    assert (is_answered(2, 0.6), is_answered(3, 0.4)) == (False, True)
    runner.close(0)


def test_tier_that_is_switched_off_is_reported_as_down():
    nameless = SimpleNamespace(first_layouts=list)  # As when the weights can't be read.
    settings = Settings.parse({"cpu_bytes_to_use": "1GiB"})
    worker = TierWorker([DictTier()], LAYOUT, [0], nameless, settings, lambda: 0.0)
    probe = TierOrder(1, 0, Keys([bytes(32)]), Probe(Search(1, 0, range(1, 2), 16)))
    worker.start(SimpleNamespace(tier_orders=[probe]))
    assert [report.detail.is_up for report in worker.take_reports()] == [False]
    worker.shutdown()
