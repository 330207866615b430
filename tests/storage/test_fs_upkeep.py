"""The fs tier looks after itself when its folder, its bound or the clock changes."""

import errno
import os
import shutil
import threading
import time
from types import SimpleNamespace

import pytest

from vllm_kv_offload_plugin.storage.fs import ledger, space
from vllm_kv_offload_plugin.testing.tiers import record

from ..servers import wait_until
from .test_fs import MIB, fill, fs, space_used

SECOND_NS = 10**9


def held(tier):
    return {listing.key for listing in tier.scan()}


def path_of(root, key):
    (path,) = root.rglob(f"{key.hex()}.kv")
    return path


@pytest.fixture
def slow_deletes(mocker):
    """Each takes 4 ms on the lock's clock. Gives how long the lock was held each time."""
    clock, turns, unlink, close = threading.local(), [], os.unlink, os.close

    def now():
        return getattr(clock, "now", 0.0)

    def slowly(path, **options):
        clock.now = now() + 0.004
        unlink(path, **options)

    def flock(fd, how):
        ledger_flock(fd, how)
        clock.locked = fd, now()

    def unlock(fd):
        if getattr(clock, "locked", (None,))[0] == fd:
            turns.append(now() - clock.__dict__.pop("locked")[1])
        close(fd)

    ledger_flock = ledger.fcntl.flock
    mocker.patch.object(ledger, "time", SimpleNamespace(monotonic=now, sleep=time.sleep))
    mocker.patch.object(ledger, "fcntl", SimpleNamespace(flock=flock, LOCK_EX=ledger.fcntl.LOCK_EX))
    mocker.patch("os.unlink", slowly)
    mocker.patch("os.close", unlock)
    return turns


def test_lowered_bound_is_reached_in_short_turns_while_writers_go_on(tmp_path, slow_deletes):
    fill(fs(tmp_path, 16 * MIB), 900, 4000)
    tier = fs(tmp_path, MIB)
    wait_until(lambda: len(held(tier)) < 900)
    written = fill(tier, 3, 4000)
    assert len(held(tier)) > 400, "the writer has waited for the others to go"
    wait_until(lambda: space_used(tmp_path) <= MIB)
    assert tier.contains([r.key for r in written]) == [True] * 3
    assert max(slow_deletes) < 0.1


def test_large_write_and_large_delete_take_short_turns(tmp_path, slow_deletes):
    tier = fs(tmp_path, MIB)
    fill(tier, 200, 4000)
    fill(tier, 1, 400_000)
    tier.delete(list(held(tier)))
    assert not held(tier)
    assert 0 < max(slow_deletes) < 0.1


def test_full_folder_takes_a_hundredth_more_while_it_is_scanned(tmp_path, mocker):
    fill(fs(tmp_path, 4 * MIB), 70)
    done, scan = threading.Event(), space.scan
    mocker.patch.object(space, "scan", lambda folder: done.wait() and scan(folder))
    tier = fs(tmp_path, 4 * MIB)
    before = len(held(tier))
    writer = threading.Thread(target=fill, args=(tier, 60, 4000), daemon=True)
    writer.start()
    wait_until(lambda: space_used(tmp_path) > 4 * MIB - 65_536 and len(held(tier)) >= before + 9)
    writer.join(0.2)
    assert writer.is_alive() and space_used(tmp_path) <= 1.01 * 4 * MIB
    done.set()
    writer.join()
    wait_until(lambda: space_used(tmp_path) <= 4 * MIB)


@pytest.mark.parametrize("which", ["every other", "newest", "oldest", "whole shards"])
@pytest.mark.parametrize("writers", [1, 3])
def test_no_live_record_is_evicted_after_half_are_deleted_by_hand(tmp_path, mocker, which, writers):
    mocker.patch.object(space, "_LOOK_AT_ALL_SHARDS_S", 0)
    tiers = [fs(tmp_path) for _ in range(writers)]
    records = [fill(tiers[n % writers], 1, 16_000)[0] for n in range(150)]
    for tier in tiers:
        tier.close()
    time.sleep(0.02)  # The kernel's clock for files is coarse.
    paths = [path_of(tmp_path, r.key) for r in records if tiers[0].contains([r.key])[0]]
    half = len(paths) // 2
    if which == "whole shards":
        for shard in sorted({path.parent for path in paths})[::2]:
            shutil.rmtree(shard)
    else:
        chosen = {"every other": paths[::2], "newest": paths[half:], "oldest": paths[:half]}
        for path in chosen[which]:
            path.unlink()
    live = held(tiers[0])
    for number in range(20):
        fill(tiers[number % writers], 1, 16_000)
    assert len(paths) < 150 and live < held(tiers[0])
    assert tiers[0].usage()[0] == pytest.approx(space_used(tmp_path), rel=0.15)


@pytest.mark.parametrize("seconds", [30, 3600, -86_400])
@pytest.mark.parametrize("restarts", [False, True])
def test_all_writes_are_kept_after_the_clock_jumps(tmp_path, mocker, seconds, restarts):
    tier, time_ns = fs(tmp_path), time.time_ns
    fill(tier, 450, 4000)
    tier.close()
    mocker.patch("time.time_ns", lambda: time_ns() - seconds * SECOND_NS)
    tier = fs(tmp_path) if restarts else tier
    written = fill(tier, 300, 4000)
    assert {r.key for r in written} <= held(tier)
    wait_until(lambda: space_used(tmp_path) <= 2 * MIB)


@pytest.mark.parametrize("fault", ["a folder", "a link", "a bad sector"])
def test_one_unreadable_file_is_one_miss(tmp_path, mocker, fault):
    tier = fs(tmp_path)
    records, preadv = fill(tier, 3, 100), os.preadv
    path = path_of(tmp_path, records[1].key)

    def read_or_fail(fd, *arguments):
        if os.fstat(fd).st_ino == path.stat().st_ino:
            raise OSError(errno.EIO, "Input/output error")
        return preadv(fd, *arguments)

    if fault == "a bad sector":
        mocker.patch("os.preadv", read_or_fail)
    else:
        path.unlink()
        path.mkdir() if fault == "a folder" else path.symlink_to(path_of(tmp_path, records[0].key))
    assert [size or 0 for size in tier.read(records)] == [100, 0, 100]
    assert tier.write([record(100)]) == 1
