"""Start-up and shutdown: the budget, shared pools, and what is refused."""

import importlib
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

from vllm_kv_offload_plugin import KVOffloadConnector
from vllm_kv_offload_plugin.cache.budget import plan_pools
from vllm_kv_offload_plugin.cache.groups import Kind, KVGroup, KVLayout
from vllm_kv_offload_plugin.config import ConfigError
from vllm_kv_offload_plugin.handlers import pool
from vllm_kv_offload_plugin.handlers.pool import SharedFile
from vllm_kv_offload_plugin.vllm import compat, groups
from vllm_kv_offload_plugin.vllm.registration import register
from vllm_kv_offload_plugin.worker import host_memory

from ..servers import wait_until
from ..simulation.copies import SimulatedHandler
from ..simulation.scenario import Group
from ..simulation.scripts import ask


def pools(world):
    return [rank.connector._worker._share.pool for rank in world.ranks]


def test_registering_twice_is_harmless():
    register()
    register()
    found = KVConnectorFactory.get_connector_class_by_name("KVOffloadConnector")
    assert found is KVOffloadConnector


def test_one_line_gives_capacity_groups_and_handler(start, logged):
    start("window", "window", "full", settings={"cpu_bytes_to_use": "64KiB"})
    assert logged[-1] == (
        "KV offloading: 64 KiB of RAM holds up to 8160 tokens, in chunks of 8. Groups: "
        "2 x sliding window (8-token blocks), 1 x full attention (8-token blocks). "
        "Handler: SimulatedHandler. Eviction: hazard. "
        "A token takes 8 B, and a resume point up to 256 B."
    )


def test_chunk_in_tokens(start):
    world = start(Group("full", 4), "window", settings={"block_size": 24})
    assert [world.serve(ask(70)) for _ in range(2)] == [0, 48]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cpu_bytes_to_use": 255}, "too small for one chunk of 8 tokens.*at least 256 bytes"),
        (
            {"cpu_bytes_to_use": "900TiB"},
            "900 TiB on this host, for 2 rank.*Lower cpu_bytes_to_use",
        ),
        ({"eviction_policy": "fifo"}, "'fifo' is unknown. Choose one of: arc, hazard, lru"),
        ({"record_trace": "/proc/absent/trace"}, "record_trace can't be written"),
        ({"block_size": 12}, "Use a multiple of 8"),
        ({"blocks_per_chunk": 20}, "fits in no request of at most 160"),
        ({"store_treshold": 2}, "Did you mean 'store_threshold'"),
    ],
)
def test_bad_setting_stops_the_start(start, settings, message):
    with pytest.raises(ConfigError, match=message):
        start("window", "full", tp=2, settings=settings)


def test_unknown_kind_of_group_is_refused_by_name(start, mocker):
    mocker.patch.dict(groups._KINDS).pop("SlidingWindowManager")
    with pytest.raises(ConfigError, match="KV group 1, whose kind is SlidingWindowManager"):
        start("full", "window")


def test_mamba_without_prefix_caching_runs_with_a_warning(start, logged):
    world = start("mamba", "full", prefix_caching=False)
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 0]
    assert "unless --enable-prefix-caching is on" in logged[-1]


@pytest.mark.parametrize("version", ["0.33.1", "0.37.0rc1"])
def test_other_vllm_version_gets_a_clear_message(mocker, version):
    mocker.patch.object(compat, "version", return_value=version)
    with pytest.raises(ConfigError, match=rf"supports vLLM 0.34 to 0.36, but {version} is"):
        compat._installed_release()


def test_dependency_range_is_the_supported_one():
    required = importlib.metadata.requires("vllm-kv-offload-plugin")
    assert "vllm<0.37,>=0.34" in required
    assert compat.SUPPORTED == ("0.34", "0.35", "0.36")


@pytest.mark.parametrize(
    ("membership", "file"),
    [
        ("0::/pod/app", "sys/fs/cgroup/pod/memory.max"),
        ("4:cpu,memory:/not/mounted/here", "sys/fs/cgroup/memory/memory.limit_in_bytes"),
    ],
)
def test_containers_limit_counts(tmp_path, membership, file):
    files = {
        "proc/self/cgroup": membership,
        "sys/fs/cgroup/pod/app/memory.max": "max",
        file: "4096",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert host_memory.memory_limit(tmp_path) == (4096, "container")


def test_replicas_of_one_host_must_fit_together(mocker):
    mocker.patch.object(host_memory, "memory_limit", return_value=(100 << 30, "container"))
    host_memory.check_host_memory(30 << 30, ranks=2, replicas=3)
    with pytest.raises(ConfigError, match=r"120 GiB on this host.*4 data-parallel.*has 100 GiB"):
        host_memory.check_host_memory(30 << 30, ranks=2, replicas=4)


@given(
    st.lists(st.integers(4096, 40 << 20), min_size=1, max_size=5),
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
)
def test_any_page_sizes_fill_their_frames_within_the_budget(page_bytes, stage_layers):
    block_bytes = [[size * layers for size in page_bytes] for layers in stage_layers]
    layout = KVLayout(tuple(KVGroup(n, Kind.FULL, 1) for n in range(len(page_bytes))), 1)
    plan = plan_pools(1 << 36, block_bytes, layout)
    assert plan.frame_count * sum(plan.frame_bytes) <= 1 << 36
    for sizes, frame_bytes in zip(block_bytes, plan.frame_bytes, strict=True):
        for size, frames in zip(sizes, plan.block_frames, strict=True):
            assert 0.95 <= size / (frames * frame_bytes) <= 1


def test_resident_memory_is_what_was_asked_for_and_shutdown_frees_it(start, mocker):
    start("full").drain()  # Or the first engine's imports would count.
    asked = (64 << 20) + (1 << 20)
    before = psutil.Process().memory_info().rss
    world = start(
        Group("full", 8, width=64), tp=2, device_blocks=21, settings={"cpu_bytes_to_use": asked}
    )
    assert [pool.size for pool in pools(world)] == [asked // 2] * 2
    assert asked <= psutil.Process().memory_info().rss - before + (1 << 20) < asked * 1.1
    parts = [
        world.halves[0]._ram.managers[0],
        *(r.connector._worker._handler for r in world.ranks),
    ]
    shutdowns = [mocker.spy(part, "shutdown") for part in parts]
    world.shut_down()
    assert [shutdown.call_count for shutdown in shutdowns] == [1, 1, 1]
    assert psutil.Process().memory_info().rss - before < asked * 0.1


@pytest.mark.parametrize("equal_ranks", [1, 2, 4])
def test_ranks_with_equal_bytes_store_them_once(start, equal_ranks):
    world = start("mla", tp=4, equal_ranks=equal_ranks, settings={"cpu_bytes_to_use": "64KiB"})
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 48]
    assert world.moved_blocks == {"store": 6 * 4 // equal_ranks, "load": 6 * 4}
    assert world.halves[0]._ram._cache.capacity_tokens == 2048 * equal_ranks


def test_ranks_that_share_a_pool_each_claim_a_part_of_it(start, mocker):
    populate = mocker.spy(pool.HostPool, "populate")
    start("mla", tp=4, equal_ranks=4, settings={"cpu_bytes_to_use": "64KiB"})
    parts = sorted((call.args[1] for call in populate.call_args_list), key=min)
    assert parts == [range(n << 14, (n + 1) << 14) for n in range(4)]


def test_ranks_that_cannot_share_keep_a_copy_each(start, mocker, logged):
    mocker.patch.object(SharedFile, "open", side_effect=PermissionError("denied"))
    world = start("mla", tp=2, equal_ranks=2, settings={"cpu_bytes_to_use": "64KiB"})
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 48]
    assert [pool.size for pool in pools(world)] == [32 << 10] * 2
    assert "can't map one pool (denied)" in logged[0]


@pytest.mark.slow
def test_sigkill_leaves_no_shared_memory_behind():
    code = (
        "from vllm_kv_offload_plugin.handlers.pool import SharedFile\n"
        "import mmap, os, sys\n"
        "file = SharedFile.create(); os.ftruncate(file.fd, 4096); mmap.mmap(file.fd, 0)[0] = 7\n"
        "print(*file, flush=True); sys.stdin.read()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as owner:
        fd = SharedFile(*map(int, re.findall(r"\d+", owner.stdout.readline()))).open()
        owner.send_signal(signal.SIGKILL)
    assert os.read(fd, 1) == b"\x07"
    assert os.fstat(fd).st_nlink == 0, "it has a name, so it would outlive its last user"
    assert "memfd:" in str(Path(f"/proc/self/fd/{fd}").readlink())
    os.close(fd)


@pytest.mark.parametrize("fails", [False, True])
def test_async_init_serves_before_the_pool_is_pinned(start, mocker, logged, fails):
    may_pin = threading.Event()

    def pin(handler, span):
        assert may_pin.wait(30)
        if fails:
            raise RuntimeError("no more pinned memory")

    mocker.patch.multiple(pool, DEFERRED_SPAN_BYTES=4096, _START_BYTES=1)
    mocker.patch.object(SimulatedHandler, "pin", pin)
    world = start("full", tp=2, settings={"async_init": True, "async_init_pin_pace": 0})
    request = world.submit("early", ask(50))
    world.generate()
    assert request.num_output_tokens == 2 and not world.moved_blocks
    may_pin.set()

    def is_idle():
        world.step()
        return not world.has_work

    wait_until(is_idle, 30)
    world.submit("late", ask(50))
    wait_until(is_idle, 30)
    assert world.reset()
    again = world.submit("again", ask(50))
    wait_until(is_idle, 30)
    assert world.hits[again] == 48
    assert any("plain torch copies for KV: no more pinned" in line for line in logged) == fails


def test_what_check_would_fail_on_is_a_warning_with_the_same_words(start, logged, tmp_path):
    start("full", settings={"record_trace": str(tmp_path / "absent/trace")})
    assert any(f"record_trace: There is no folder '{tmp_path}/absent'" in line for line in logged)
