import errno
import os
import random
import shutil
import stat
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import pytest

from vllm_kv_offload_plugin import Record
from vllm_kv_offload_plugin.config import ConfigError
from vllm_kv_offload_plugin.storage import create_tiers
from vllm_kv_offload_plugin.storage.fs import ledger, space
from vllm_kv_offload_plugin.storage.fs.folder import Folder
from vllm_kv_offload_plugin.testing.tiers import TierContract, open_tier, read_back, record
from vllm_kv_offload_plugin.worker import host_memory

from ..servers import wait_until
from .requests import Prompt

MIB = 1 << 20


def fs(root, max_bytes=2 * MIB, **more):
    return open_tier({"type": "fs", "root_dir": str(root), "max_bytes": max_bytes, **more})


def space_used(root):
    total = 0
    for folder, _, names in os.walk(root):
        for path in (folder, *(f"{folder}/{name}" for name in names)):
            with suppress(FileNotFoundError):
                total += os.lstat(path).st_blocks * 512
    return total


def fill(tier, count, size=60_000):
    records = [record(size, used_ns=time.time_ns() + n) for n in range(count)]
    assert [tier.write([r]) for r in records] == [1] * count
    return records


class TestDisk(TierContract):
    @pytest.fixture
    def settings(self, tmp_path):
        return {"type": "fs", "root_dir": str(tmp_path / "not yet/cache à côté")}


class TestTmpfs(TierContract):
    @pytest.fixture
    def settings(self):
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            yield {"type": "fs", "root_dir": folder, "max_bytes": "32MiB"}


class TestWithoutDirectIo(TestDisk):
    @pytest.fixture(autouse=True)
    def refuse_direct_io(self, mocker):
        real_open = os.open

        def open_without(path, flags, *args, **kwargs):
            if flags & os.O_DIRECT:
                raise OSError(errno.EINVAL, "Invalid argument")
            return real_open(path, flags, *args, **kwargs)

        mocker.patch("os.open", open_without)


def test_direct_io_is_used_where_it_works(tmp_path):
    try:
        os.close(os.open(tmp_path / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no O_DIRECT")
    tier, written = fs(tmp_path), record(8192, 100, 64)
    tier.write([written])
    assert read_back(tier, written.key, 8192, 100, 64) == written.to_bytes()
    assert tier._files.direct


def test_least_recently_used_go_first(tmp_path):
    tier = fs(tmp_path)
    old = fill(tier, 20)
    tier.refresh([Record(r.key, (), time.time_ns()) for r in old[:5]])
    new = fill(tier, 15)
    kept = tier.contains([r.key for r in old[5:] + old[:5] + new])
    assert kept == sorted(kept) and 5 < kept.count(False) < 15


def test_prompt_larger_than_the_bound_keeps_its_prefix(tmp_path):
    tier, now = fs(tmp_path), time.time_ns()
    records = [record(60_000, used_ns=now - 1000 * n) for n in range(60)]
    written = tier.write(records)
    assert 20 < written < 35
    assert tier.contains([r.key for r in records]) == [n < written for n in range(60)]


def test_bound_holds_across_restarts_and_when_it_is_lowered(tmp_path):
    for _ in range(3):
        fill(fs(tmp_path, 4 * MIB), 70)
        assert 3.5 * MIB < space_used(tmp_path) <= 4 * MIB
    fs(tmp_path, 2 * MIB)
    wait_until(lambda: space_used(tmp_path) <= 2 * MIB)


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(bytes(len(path.read_bytes()))),
        lambda path: path.write_bytes(path.read_bytes()[:-9] + os.urandom(5000)),
        lambda path: shutil.rmtree(path.parent),
        lambda path: [file.unlink() for file in path.parent.glob("*/*.kv")],
    ],
)
def test_damaged_bookkeeping_is_rebuilt(tmp_path, damage):
    tier = fs(tmp_path)
    fill(tier, 25)
    tier.close()
    damage(tmp_path / "kv-offload-v1/ledger")
    fill(tier, 60)
    assert 1.6 * MIB < space_used(tmp_path) <= 2 * MIB


def test_start_and_first_write_do_not_wait_for_a_scan(tmp_path, mocker):
    fill(fs(tmp_path), 5)
    with ledger.LedgerLock(Folder(tmp_path, False)) as opened:
        opened.ledger.scanned_at = 0
    scanning, done = threading.Event(), threading.Event()
    real = space.scan
    mocker.patch.object(space, "scan", lambda at: (scanning.set(), done.wait(), real(at))[-1])
    tier = fs(tmp_path)
    assert scanning.wait(10)
    (written,) = fill(tier, 1)
    assert read_back(tier, written.key, 60_000) == written.to_bytes()
    done.set()


def test_other_programs_files_are_neither_counted_nor_deleted(tmp_path):
    tier = fs(tmp_path)
    others = [
        tmp_path / name for name in ("x.kv", "kv-offload-v1/00/notes.kv", "kv-offload-v1/tmp/a")
    ]
    for path in others:
        path.write_bytes(bytes(2 * MIB))
    fill(tier, 80)
    assert all(path.stat().st_size == 2 * MIB for path in others)
    assert 1.6 * MIB < space_used(tmp_path) - 6 * MIB <= 2 * MIB


@pytest.mark.parametrize(
    ("group_access", "modes"), [(False, {0o600, 0o700}), (True, {0o660, 0o2770})]
)
def test_files_are_private_unless_configured_otherwise(tmp_path, group_access, modes):
    fill(fs(tmp_path, group_access=group_access), 3)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == modes


def test_without_a_bound_it_takes_a_share_of_the_free_space_and_says_so(tmp_path, logged):
    tier = fs(tmp_path, None)
    assert tier.usage()[1] == pytest.approx(shutil.disk_usage(tmp_path).free / 2, rel=0.2)
    assert "has no max_bytes, and takes" in logged[0]


def test_read_only_tier_creates_nothing(tmp_path):
    tier = fs(tmp_path / "absent", access_mode="read")
    assert tier.contains([bytes(32)]) == [False]
    assert list(tmp_path.iterdir()) == []


def test_root_that_cannot_be_made_stops_the_start(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="can't write in root_dir"):
        fs(tmp_path / "file/cache")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_failed_write_leaves_nothing_and_the_next_one_works(tmp_path, mocker, code):
    tier = fs(tmp_path)
    mocker.patch("os.writev", side_effect=OSError(code, os.strerror(code)))
    with pytest.raises(OSError, match=os.strerror(code)):
        fill(tier, 1)
    mocker.stopall()
    assert not list(tmp_path.rglob("*.part")) and not list(tmp_path.rglob("*.kv"))
    fill(tier, 1)


@pytest.mark.slow
@pytest.mark.parametrize(("bound", "size"), [(8 * MIB, 64 << 10), (1024 * MIB, 2 * MIB)])
def test_four_writers_killed_at_random_keep_the_bound_and_read_right(tmp_path, bound, size):
    root, log, rng = tmp_path / "cache", tmp_path / "log", random.Random(0)
    folder = Folder(root, False)

    def launch():
        command = [
            sys.executable,
            "-m",
            "tests.storage.churn",
            root,
            bound,
            size,
            rng.getrandbits(30),
        ]
        with log.open("a") as output:
            return subprocess.Popen(
                list(map(str, command)), stdout=output, cwd=Path(__file__).parents[2]
            )

    def totals():
        counts = Counter()
        for line in log.read_text().split("\n")[:-1]:
            counts[line.split()[0]] += int(line.split()[1])
        return counts

    writers, kills, samples = [launch() for _ in range(4)], 0, []
    try:
        wait_until(lambda: totals()["wrote"], 120)
        while totals()["wrote"] < 3 * bound or kills < 12:
            # Or on a busy machine, each might be killed before it has finished its imports.
            size_before = log.stat().st_size
            wait_until(lambda before=size_before: log.stat().st_size > before, 120)
            time.sleep(rng.uniform(0.1, 0.6))
            assert all(writer.poll() is None for writer in writers), "a writer crashed"
            with ledger.LedgerLock(folder):  # Or the walk would see a victim and its heir.
                samples.append(space_used(root))
            victim = writers.pop(0)
            victim.kill()
            victim.wait()
            writers.append(launch())
            kills += 1
            assert kills < 1000, "the writers get nowhere"
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert totals()["read"] and not totals()["WRONG"]
    assert max(samples) <= 1.1 * bound
    fill(fs(root, bound), 1)
    assert 0.9 * bound <= space_used(root) <= 1.1 * bound
    wait_until(lambda: not list((root / "kv-offload-v1/tmp").iterdir()))
    shutil.rmtree(root)


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["size=2m", "nr_inodes=110"])
def test_file_system_that_fills_up_below_the_bound_evicts_and_goes_on(tmp_path, limit):
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount += [f'mount -t tmpfs -o {limit} cache "$0" && exec "$@"', str(tmp_path)]
    if subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a file system")
    module = [sys.executable, "-m", "tests.storage.full_file_system", str(tmp_path)]
    subprocess.run([*mount, *module], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("times", ["whole seconds", "another user's"])
def test_tails_go_first_where_their_times_cannot_be_chosen(tmp_path, mocker, times):
    utime = os.utime

    def set_time(file, ns=None):
        if times == "whole seconds":
            return utime(file, ns=(ns[0] // 10**9 * 10**9,) * 2)
        if ns and not isinstance(file, int):
            raise PermissionError
        return utime(file, ns=ns) if ns else utime(file)

    mocker.patch("os.utime", set_time)
    mocker.patch("vllm_kv_offload_plugin.storage.format.grid.chunks_in", lambda *_: 1)
    tier, now = fs(tmp_path), time.time_ns() // 10**9 * 10**9 - 5 * 10**8
    long = Prompt(tier, range(400), 8192)
    long.write(used_ns=now)
    fitting = long.hit()
    long.write(used_ns=now)
    Prompt(tier, ["later"] * 20, 8192).write(used_ns=time.time_ns() + 2 * 10**9)
    assert fitting > 120
    assert long.hit() >= fitting - 25


def test_file_that_another_host_has_deleted_is_a_miss(tmp_path, mocker):
    tier = fs(tmp_path)
    (written,) = fill(tier, 1)
    for call in ("preadv", "utime", "lstat"):
        mocker.patch(f"os.{call}", side_effect=OSError(errno.ESTALE, "Stale file handle"))
    assert (tier.read([written]), tier.refresh([written])) == ([None], [False])
    tier.delete([written.key])


def test_file_system_without_locks_stops_the_start_with_the_fix(tmp_path, mocker):
    mocker.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Function not implemented"))
    with pytest.raises(ConfigError, match="-o flock"):
        fs(tmp_path)


def test_tmpfs_counts_as_the_hosts_memory(mocker):
    def host_bytes(root, **more):
        (tier,) = create_tiers([{"type": "fs", "root_dir": root, "max_bytes": "8MiB", **more}])
        return tier.host_bytes()

    assert host_bytes("/dev/shm/not yet/there") == 8 * MIB
    assert host_bytes("/dev/shm/x", access_mode="read") == host_bytes("/proc/x") == 0
    mocker.patch.object(host_memory, "memory_limit", return_value=(10 * MIB, "container"))
    host_memory.check_host_memory(2 * MIB, 1, 1, 8 * MIB)
    with pytest.raises(ConfigError, match="tmpfs up to 8 MiB more"):
        host_memory.check_host_memory(2 * MIB, 1, 2, 8 * MIB)
