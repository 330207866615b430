"""A tier is ready before the first request, and its first probe is given time."""

import threading
from types import SimpleNamespace

import pytest

from vllm_kv_offload_plugin.storage.runner import TierRunner
from vllm_kv_offload_plugin.storage.work import Lane

from ..servers import wait_until
from .requests import DictTier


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
        endings = list(runner.poll())
        answered.set()
        wait_until(lambda: endings.extend(runner.poll()) or endings)
        return endings[0].success

    assert is_answered(1, first_takes_s) == hits
    assert (is_answered(2, 0.6), is_answered(3, 0.4)) == (False, True)
    runner.close(0)
