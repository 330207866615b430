"""Format version 2."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_kv_offload_plugin.storage.format import pack
from vllm_kv_offload_plugin.storage.format.versions import Verdict, judge
from vllm_kv_offload_plugin.testing.tiers import open_tier

from .requests import DictTier, Prompt

MIB = 1 << 20


@pytest.fixture
def disk(tmp_path):
    return open_tier({"type": "fs", "root_dir": str(tmp_path), "max_bytes": "64MiB"})


def small_packs(mocker, chunks):
    mocker.patch("vllm_kv_offload_plugin.storage.format.grid.chunks_in", lambda *_: chunks)


def packs_in(folder):
    return sorted(
        (f for f in folder.rglob("*.kv") if f.read_bytes()[:4] == b"KVOP"), key=os.path.getmtime
    )


@pytest.mark.parametrize(
    ("pack_mib", "chunk_kib", "chunks"),
    [
        (4, 16, 250),
        (4, 64, 63),
        (4, 2048, 1),
        (4, 9000, 1),
        (8, 16, 500),
        (8, 2048, 3),
        (16, 64, 255),
    ],
)
def test_length_of_a_full_pack_is_part_of_the_format(pack_mib, chunk_kib, chunks):
    assert pack.chunks_in(pack_mib * MIB, chunk_kib << 10) == chunks


words = st.lists(st.integers(0, 1), min_size=1, max_size=14)


@given(st.integers(1, 5), st.lists(st.tuples(words, st.integers(0, 14)), max_size=8), words)
def test_hit_is_the_longest_prefix_written_and_nothing_is_stored_twice(full, prompts, asked):
    tier = DictTier()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vllm_kv_offload_plugin.storage.format.grid.chunks_in", lambda *_: full)
        for text, answer_from in prompts:
            prompt = Prompt(tier, text, 64)
            prompt.write(0, min(answer_from, len(text)))
            prompt.write(min(answer_from, len(text)))
        prefixes = {tuple(text[:n]) for text, _ in prompts for n in range(1, len(text) + 1)}
        longest = sum(tuple(asked[:n]) in prefixes for n in range(1, len(asked) + 1))
        for start in range(longest + 1):
            assert Prompt(tier, asked, 64).hit(start) == longest
    packs = [value for value in tier.values.values() if value[:4] == b"KVOP"]
    assert sum((len(value) - 52) // (64 + 16) for value in packs) == len(prefixes)


@pytest.mark.parametrize("scattered", [False, True])
def test_long_prompt_takes_few_files_and_is_read_with_one_call_each(
    disk, tmp_path, mocker, scattered
):
    Prompt(disk, range(2200), 16 << 10, scattered).write()
    assert len(packs_in(tmp_path)) == 3
    reads = mocker.spy(os, "preadv")
    assert Prompt(disk, range(2200), 16 << 10, scattered).read() == 2200
    assert reads.call_count == 3 + 1  # The last pack is found through its index.


@pytest.mark.parametrize("damage", ["flipped", "cut short"])
@pytest.mark.parametrize("chunk", [0, 1, 17, 29])
def test_damage_loses_only_what_follows_it_and_is_written_again(disk, tmp_path, damage, chunk):
    prompt = Prompt(disk, range(30))
    prompt.write()
    (file,) = packs_in(tmp_path)
    content, at = file.read_bytes(), 4096 + chunk * 4096 + 99
    rest = bytes([content[at] ^ 1]) + content[at + 1 :] if damage == "flipped" else b""
    file.write_bytes(content[:at] + rest)
    assert (prompt.hit(), prompt.progress.bad_records) == (chunk, 1)
    prompt.write()
    assert prompt.hit() == 30


def test_no_damage_to_any_byte_gives_wrong_kv_or_passes_verify():
    tier = DictTier()
    prompt = Prompt(tier, range(3), 64)
    prompt.write()
    intact = dict(tier.values)
    for key, value in intact.items():
        assert judge(key, np.frombuffer(value, np.uint8)) is Verdict.GOOD
        for at in range(len(value)):
            for damaged in (value[:at], value[:at] + bytes([value[at] ^ 1]) + value[at + 1 :]):
                tier.values = intact | {key: damaged}
                assert prompt.hit() <= 3  # It checks the bytes.
                assert judge(key, np.frombuffer(damaged, np.uint8)) is not Verdict.GOOD


def test_probe_looks_past_indexes_whose_packs_were_evicted(disk, tmp_path, mocker):
    small_packs(mocker, 4)
    prompt = Prompt(disk, range(200))
    prompt.write()
    for file in packs_in(tmp_path)[:30]:
        file.unlink()
    assert prompt.probe() == 80
    prompt.write()
    assert prompt.hit() == 200


def test_writers_that_race_for_a_shared_start_all_keep_their_prompts(disk):
    for shared in range(10):
        prompts = [Prompt(disk, [f"system {shared}"] * 20 + [own] * 20) for own in range(4)]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(Prompt.write, prompts))
        assert [prompt.hit() for prompt in prompts] == [40] * 4


def test_tier_smaller_than_a_pack_keeps_most_of_what_fits(tmp_path):
    tier = open_tier({"type": "fs", "root_dir": str(tmp_path), "max_bytes": "2MiB"})
    prompt = Prompt(tier, range(100), 64 << 10)
    prompt.write()
    assert prompt.progress.dropped_records
    assert 22 <= prompt.hit() < 32


def test_write_keeps_to_its_allowance_and_still_marks_the_rest_as_used(disk, tmp_path):
    prompt = Prompt(disk, range(100))
    assert 20 * 4096 < prompt.write(used_ns=10**18, most_bytes=50 * 4096) <= 50 * 4096
    hit = prompt.hit()
    assert prompt.write(used_ns=10**18 + 10**9, most_bytes=0) == 0
    assert 20 < hit == prompt.hit()
    assert min(file.stat().st_mtime_ns for file in tmp_path.rglob("*.kv")) > 10**18
