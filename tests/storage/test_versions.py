"""What a release has stored stays readable, on every kind of tier."""

import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from vllm_kv_offload_plugin import Record
from vllm_kv_offload_plugin.cache.authors import author_of
from vllm_kv_offload_plugin.cache.keys import Keys
from vllm_kv_offload_plugin.storage.format import lists
from vllm_kv_offload_plugin.storage.fs import ledger
from vllm_kv_offload_plugin.testing.tiers import open_tier

from ..servers import s3_server, valkey_server
from .requests import NAMESPACE, Prompt

FIXTURES = Path(__file__).parent / "fixtures"


def fs(root, **more):
    return open_tier({"type": "fs", "root_dir": str(root), "max_bytes": "1MiB", **more})


def version_1_prompts(tier):
    """The first release's own code stored this one."""
    prompt = Prompt(tier, range(3), 64)
    prompt.keys = Keys([bytes([n]) * 32 for n in range(3)])
    prompt.kv = np.arange(192, dtype=np.uint8).reshape(3, 64)
    return [prompt]


def version_2_prompts(tier):
    """One that is longer than a full pack, and one that forks from it."""
    return [Prompt(tier, range(1003), 32), Prompt(tier, [0, 1, "fork", 3], 32)]


def write_version_2_fixture(root):
    for prompt in version_2_prompts(fs(root)):
        prompt.write(used_ns=10**18)


AUTHOR = author_of("acme", "salt")
LIST = [lists.Prefix("pin", 10**18, AUTHOR, 32, bytes(64)), lists.Prefix("released", 10**18)]


def version_3_prompts(tier):
    return [Prompt(tier, range(5), 32, label="model", author=author) for author in (AUTHOR, b"")]


def stored_list(tier):
    return lists.StoredList(tier, NAMESPACE.model[:8], NAMESPACE.model, "pins")


def write_version_3_fixture(root):
    for prompt in version_3_prompts(tier := fs(root)):
        prompt.write(used_ns=10**18)
    stored_list(tier).write(lists.encode(LIST), 10**18)


def test_stored_list_opens_whole():
    stored = stored_list(fs(FIXTURES / "v3", access_mode="read"))
    assert lists.decode(stored.read(stored.head())) == LIST


@pytest.mark.parametrize("access_mode", ["read", "readwrite"])
@pytest.mark.parametrize(
    ("name", "prompts"),
    [("v1", version_1_prompts), ("v2", version_2_prompts), ("v3", version_3_prompts)],
)
def test_stored_folder_opens_whole(tmp_path, name, prompts, access_mode):
    root = shutil.copytree(FIXTURES / name, tmp_path / "cache")
    counted = ledger.Ledger.decode((root / "kv-offload-v1/ledger").read_bytes()).used
    assert ledger.UNKNOWN not in counted
    for prompt in prompts(fs(root, access_mode=access_mode)):
        assert prompt.hit() == prompt.chunks


def test_version_1_counts_towards_the_bound_and_ages_out(tmp_path):
    tier = fs(tmp_path)
    old = Prompt(tier, range(60))
    old.write_version_1()
    assert tier.usage()[0] > 60 * 4096
    for number in range(8):
        Prompt(tier, [f"new {number}"] * 30).write()
    assert old.hit() == 0
    assert tier.usage()[0] <= 1 << 20


@pytest.mark.slow
class TestEachKindOfTier:
    @pytest.fixture(scope="class", params=["fs", "valkey", "s3"])
    @classmethod
    def settings(cls, request, tmp_path_factory):
        folder = tmp_path_factory.mktemp(request.param)
        with ExitStack() as stack:
            if request.param == "s3":
                yield stack.enter_context(s3_server(folder))
            elif request.param == "valkey":
                port, _ = stack.enter_context(valkey_server(folder))
                yield {"type": "valkey", "url": f"valkey://127.0.0.1:{port}"}
            else:
                yield {"type": "fs", "root_dir": str(folder)}

    def test_records_of_the_first_release_hit(self, settings):
        tier = open_tier(settings | ({"tokens_per_object": 16} if "bucket" in settings else {}))
        for file in (FIXTURES / "v1").rglob("*.kv"):
            tier.write([Record(bytes.fromhex(file.stem), [np.fromfile(file, np.uint8)])])
        assert version_1_prompts(tier)[0].hit() == 3

    @pytest.mark.parametrize("old_chunks", [5, 16, 37])
    def test_prompt_begun_by_an_old_engine_and_continued_by_a_new_one(self, settings, old_chunks):
        prompt = Prompt(open_tier(settings), [f"mixed {old_chunks}"] * 70)
        prompt.write_version_1(old_chunks)
        assert prompt.hit() == old_chunks
        prompt.write(old_chunks)
        assert prompt.hit() == 70

    def test_hit_ends_at_any_chunk(self, settings):
        tier, text = open_tier(settings), [f"any {n}" for n in range(300)]
        Prompt(tier, text, 64 << 10).write()
        for shared in (1, 200, 254, 255, 256, 299):
            assert Prompt(tier, [*text[:shared], "other"], 64 << 10).hit() == shared
