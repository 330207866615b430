"""A tier in a helper process: its jobs, its death, and the death of its worker."""

import mmap
import multiprocessing
import os
import signal
import time
from itertools import count

import numpy as np
import psutil
import pytest

from vllm_kv_offload_plugin import ConfigError
from vllm_kv_offload_plugin.jobs import JobEnd
from vllm_kv_offload_plugin.storage import create_tiers
from vllm_kv_offload_plugin.storage.access import RecordLayout
from vllm_kv_offload_plugin.storage.records.pool_bytes import GatheredBytes, PoolBytes
from vllm_kv_offload_plugin.storage.work import Part
from vllm_kv_offload_plugin.testing.tiers import open_tier
from vllm_kv_offload_plugin.tiering.tasks import Read, TierOrder, Write
from vllm_kv_offload_plugin.worker.helper import jobs as helper

from ..engine.slow_tier import SlowTier
from ..servers import has_ended, wait_until
from .requests import LAYOUT, NAMESPACE, DictTier, Prompt

pytestmark = pytest.mark.slow
CHUNKS = range(20)
PART = Part(0, CHUNKS, CHUNKS, CHUNKS)
SLOW = {"type": "SlowTier", "module_path": SlowTier.__module__}


class Worker:
    def __init__(self, root, kind=PoolBytes, **settings):
        settings = {"type": "fs", "root_dir": str(root)} | settings
        self.prompt = Prompt(open_tier({"type": "fs", "root_dir": str(root)}), CHUNKS)
        os.ftruncate(fd := os.memfd_create("pool"), self.prompt.kv.size)
        self.pool = np.frombuffer(mmap.mmap(fd, 0), np.uint8)
        self.pool[:] = self.prompt.kv.ravel()
        self.jobs = helper.HelperJobs(*create_tiers([settings]), "1:fs", LAYOUT, fd)
        self.jobs.open()
        in_pool = kind(self.pool, 4096, [1], [[range(4096)]])
        self.jobs.use([RecordLayout([(NAMESPACE, in_pool)], 4096)])
        self._ids = count()

    @property
    def helper(self):
        return psutil.Process(self.jobs._process.popen.pid)

    def submit(self, task):
        self.jobs.submit(TierOrder(next(self._ids), 0, self.prompt.keys, task), 30)
        self.jobs.flush()

    def reports(self):
        found = []
        wait_until(lambda: found.extend(self.jobs.poll()) or self.jobs.is_idle)
        return found

    def write(self):
        self.submit(Write([PART], time.time_ns()))


@pytest.mark.parametrize("kind", [PoolBytes, GatheredBytes])
def test_helper_moves_the_workers_pool_and_ends_with_it(tmp_path, kind):
    worker = Worker(tmp_path, kind)
    process = worker.helper
    for number in (signal.SIGTERM, signal.SIGINT):
        process.send_signal(number)
    worker.write()
    assert worker.reports()[0].end is JobEnd.DONE and worker.prompt.hit() == 20
    worker.pool[:] = 0
    worker.submit(Read(PART))
    assert worker.reports()[0].detail.progress.blocks == 20
    assert np.array_equal(worker.pool, worker.prompt.kv.ravel())
    assert "libtorch" not in "".join(each.path for each in process.memory_maps())
    assert worker.jobs.close(5) and not process.is_running()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_tier_pauses_when_its_helper_is_lost_and_comes_back(tmp_path, fate, logged, monkeypatch):
    worker = Worker(tmp_path, **SLOW)
    with monkeypatch.context() as patch:
        patch.setattr(helper, "_LONGEST_SILENCE_S", 5)
        worker.write()
        worker.helper.send_signal(fate)
        first, second = worker.reports()
    assert (first.end, first.detail.is_up, second.end) == (JobEnd.STALLED, False, JobEnd.LATE)
    wait_until(lambda: worker.write() or worker.reports()[0].end is JobEnd.DONE)
    assert worker.prompt.hit() == 20
    said = [message for message in logged if "jobs of KV tier" in message]
    assert ["paused" in said[0], "work again" in said[1]] == [True, True]
    assert worker.jobs.close(5)


def test_bad_setting_in_the_helper_stops_the_start(tmp_path):
    (file := tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="can't write in root_dir"):
        Worker(tmp_path, root_dir=str(file))


def _write_and_die(root):
    worker = Worker(root, **SLOW)
    (root / "pid").write_text(str(worker.helper.pid))
    worker.write()
    wait_until(lambda: worker.jobs._process._outbox.empty())
    time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGKILL)


def test_helper_finishes_the_writes_of_a_killed_worker_and_exits(tmp_path, capfd):
    worker = multiprocessing.get_context("spawn").Process(target=_write_and_die, args=[tmp_path])
    worker.start()
    worker.join()
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: has_ended(pid))
    assert Prompt(open_tier({"type": "fs", "root_dir": str(tmp_path)}), CHUNKS).hit() == 20
    assert "The engine was ended while KV tier 1:fs was busy" in capfd.readouterr().err


def test_only_a_class_that_says_so_runs_in_a_helper(tmp_path):
    class Own(SlowTier):
        pass

    (built_in,) = create_tiers([{"type": "fs", "root_dir": str(tmp_path)}])
    tiers = [built_in, Own(built_in.settings), DictTier()]
    assert list(map(helper.runs_apart, tiers)) == [True, False, False]


def test_pool_for_helpers_gives_its_memory_back():
    from vllm_kv_offload_plugin import HostPool

    pool = HostPool(8, 1 << 20, [1], has_helpers=True)
    pool.populate()
    with os.fdopen(os.dup(pool.fd)) as file:
        assert os.fstat(file.fileno()).st_blocks * 512 == pool.size
        pool.close()
        assert os.fstat(file.fileno()).st_blocks == 0
