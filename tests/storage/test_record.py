import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_kv_offload_plugin import Record
from vllm_kv_offload_plugin.cache.groups import Kind, KVGroup, KVLayout
from vllm_kv_offload_plugin.cache.keys import Keys
from vllm_kv_offload_plugin.storage.format import record
from vllm_kv_offload_plugin.storage.format.catalog import Catalog, Namespace
from vllm_kv_offload_plugin.storage.fs import ledger
from vllm_kv_offload_plugin.storage.mover import Mover
from vllm_kv_offload_plugin.storage.work import Part, Progress
from vllm_kv_offload_plugin.testing.tiers import open_tier

KEY, PAYLOAD = bytes(range(32)), bytes(range(200))
SEALED = Record(KEY, record.seal(KEY, [np.frombuffer(PAYLOAD, np.uint8)])).to_bytes()
FIXTURE = Path(__file__).parent / "fixtures/v1"


def passes(stored, key=KEY):
    target = Record(key, record.blank([np.zeros(150, np.uint8), np.zeros(50, np.uint8)]))
    return record.is_intact(key, target.buffers, target.fill(stored))


def test_record_passes_under_its_own_key_only():
    assert passes(SEALED)
    assert not passes(SEALED, key=bytes(32))


def test_every_flipped_bit_and_every_cut_is_noticed():
    for position in range(len(SEALED)):
        assert not passes(SEALED[:position])
        for bit in range(8):
            damaged = bytearray(SEALED)
            damaged[position] ^= 1 << bit
            assert not passes(bytes(damaged))


@given(st.integers(0, len(SEALED)), st.integers(0, 70), st.binary(max_size=70))
def test_fuzzed_record_passes_only_if_unchanged(start, length, inserted):
    fuzzed = SEALED[:start] + inserted + SEALED[start + length :]
    assert passes(fuzzed) == (fuzzed == SEALED)


@given(st.integers(0, 1600), st.binary(min_size=1, max_size=40))
def test_fuzzed_ledger_is_taken_as_unknown(start, inserted):
    original = ledger.Ledger(1, 2, [3] * 64, [4] * 64, [5] * 64).encode()
    fuzzed = original[:start] + inserted + original[start + len(inserted) :]
    assert ledger.Ledger.decode(fuzzed).used == [3 if fuzzed == original else ledger.UNKNOWN] * 64


def version_1_request(pool):
    """Three chunks of one group. `write_fixture` stored them with the first release's code."""
    layout = KVLayout((KVGroup(0, Kind.FULL, 16),), 16)
    keys = Keys([bytes([n]) * 32 for n in range(3)])
    catalog = Catalog(layout, 1, Namespace(b"m" * 32, b"s" * 32), b"", keys)
    return Mover(pool, 64, [1], [[range(64)]]), catalog, Part(0, range(3), [0, 1, 2], range(3))


def write_fixture(root):
    mover, catalog, part = version_1_request(np.arange(192, dtype=np.uint8))
    tier = open_tier({"type": "fs", "root_dir": str(root), "max_bytes": "1MiB"})
    mover.write(tier, catalog, [part], 10**18, Progress(), lambda: True)


@pytest.mark.parametrize("access_mode", ["read", "readwrite"])
def test_folder_of_format_version_1_opens_whole(tmp_path, access_mode):
    root = shutil.copytree(FIXTURE, tmp_path / "cache")
    assert (
        ledger.UNKNOWN
        not in ledger.Ledger.decode((root / "kv-offload-v1/ledger").read_bytes()).used
    )
    pool, progress = np.zeros(192, np.uint8), Progress()
    mover, catalog, part = version_1_request(pool)
    tier = open_tier({"type": "fs", "root_dir": str(root), "access_mode": access_mode})
    mover.read(tier, catalog, part, progress, lambda: True)
    assert progress.blocks == 3
    assert pool.tolist() == list(range(192))
