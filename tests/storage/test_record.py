import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from vllm_kv_offload_plugin import Record
from vllm_kv_offload_plugin.storage.format import record
from vllm_kv_offload_plugin.storage.fs import ledger

KEY, PAYLOAD = bytes(range(32)), bytes(range(200))
SEALED = Record(KEY, record.seal(KEY, [np.frombuffer(PAYLOAD, np.uint8)])).to_bytes()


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
