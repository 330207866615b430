import base64
import shutil

import pytest

from vllm_kv_offload_plugin import ConfigError, Record
from vllm_kv_offload_plugin.storage.encryption import EncryptedTier, secrets_of
from vllm_kv_offload_plugin.testing.tiers import read_back, record

from .requests import DictTier, Prompt
from .test_versions import FIXTURES, fs

KEYS = {name: base64.b64encode(name.encode() * 32).decode() for name in "AB"}
MIB = 1 << 20


@pytest.fixture(autouse=True)
def keys(monkeypatch):
    for name, key in KEYS.items():
        monkeypatch.setenv(f"KEY_{name}", key)


def keyed(names, values=None):
    tier = DictTier(encryption_key_env=names and [f"KEY_{name}" for name in names])
    tier.values = tier.values if values is None else values
    return tier


def prompt(tier, text=range(20), size=4096, **options):
    return Prompt(tier, text, size, label="a model", **options)


def largest(tier):
    return max(tier.values, key=lambda key: len(tier.values[key]))


def fixture_prompts(tier):
    return [prompt(tier, range(9), 32), prompt(tier, [0, 1, "fork", 3], 32)]


def write_fixture(root):
    for each in fixture_prompts(fs(root, encryption_key_env="KEY_A")):
        each.write(used_ns=10**18)


def test_stored_folder_opens_whole(tmp_path):
    root = shutil.copytree(FIXTURES / "v2-encrypted", tmp_path / "cache")
    assert [p.hit() for p in fixture_prompts(fs(root, encryption_key_env="KEY_A"))] == [9, 4]


@pytest.mark.parametrize("scattered", [False, True])
@pytest.mark.parametrize("size", [32, 4096, 96 << 10, MIB + 32])
def test_hit_ends_at_any_chunk(tmp_path, size, scattered):
    tier = fs(tmp_path, encryption_key_env="KEY_A", max_bytes="1GiB")
    prompt(tier, size=size, scattered=scattered).write()
    for shared in (1, 10, 11, 19, 20):
        assert prompt(tier, [*range(shared), "other"], size, scattered=scattered).hit() == shared


def test_neither_names_nor_values_show_what_is_cached():
    tiers = [keyed(names) for names in (None, "A", "B")]
    for tier in tiers:
        prompt(tier).write()
    names = [{key[12:] for key in tier.values if any(key[12:-1])} for tier in tiers]
    assert len(set.union(*names)) == sum(map(len, names))
    plain, encrypted = (b"".join(tier.values.values()) for tier in tiers[:2])
    known = prompt(tiers[0]).keys
    assert all(key[:16] in plain and key[:16] not in encrypted for key in known)


def test_same_value_is_never_sealed_alike():
    first, second = keyed("A"), keyed("A")
    for tier in (first, second):
        prompt(tier).write()
    assert first.values[largest(first)][-999:] != second.values[largest(first)][-999:]


@pytest.mark.parametrize(("writer", "reader"), [("A", "B"), ("A", None), (None, "A")])
def test_another_key_misses_and_deletes_nothing(writer, reader):
    first = keyed(writer)
    prompt(first).write()
    before = dict(first.values)
    other = prompt(keyed(reader, first.values))
    assert (other.hit(), other.read(), other.progress.bad_records) == (0, 0, 0)
    other.write()
    assert before.items() < first.values.items()
    assert prompt(first).hit() == 20


@pytest.mark.parametrize("in_one_variable", [False, True])
def test_rotation_reads_under_all_keys_and_writes_under_the_first(monkeypatch, in_one_variable):
    values = {}
    monkeypatch.setenv("KEY_L", f"{KEYS['B']}, {KEYS['A']}\n")
    prompt(keyed("A", values)).write()
    rotating = prompt(keyed("L" if in_one_variable else "BA", values))
    assert (rotating.hit(), prompt(keyed("B", values)).hit()) == (20, 0)
    rotating.write()
    assert prompt(keyed("B", values)).hit() == 20


@pytest.mark.parametrize("forgery", ["flipped", "head", "cut", "plain", "moved", "reordered"])
def test_forgery_is_a_miss_from_where_it_begins(forgery):
    tier, other, size = keyed("A"), keyed("A" if forgery == "moved" else None), 128 << 10
    genuine = prompt(tier, range(24), size)
    genuine.write()
    prompt(other, range(forgery == "moved", 24 + (forgery == "moved")), size).write()
    value, segment = bytearray(tier.values[largest(tier)]), MIB + 16
    if forgery in ("plain", "moved"):
        value = other.values[largest(other)]
    elif forgery == "reordered":
        second, third = (slice(56 + n * segment, 56 + (n + 1) * segment) for n in (1, 2))
        value[second], value[third] = value[third], value[second]
    elif forgery == "cut":
        del value[-segment:]
    else:
        value[30 if forgery == "head" else MIB + 999] ^= 1
    tier.values[largest(tier)] = bytes(value)
    assert genuine.hit() <= (7 if forgery in ("flipped", "reordered") else 23 * (forgery == "cut"))
    assert genuine.progress.bad_records == 1


@pytest.mark.parametrize("sizes", [(1,), (MIB,), (MIB - 1, 2), (100, 2 * MIB, 5)])
def test_value_comes_back_however_it_is_split(sizes):
    inner = keyed("A")
    tier, written = EncryptedTier(inner, *secrets_of(inner)), record(*sizes)
    assert tier.write([written]) == 1
    assert read_back(tier, written.key, sum(sizes)) == written.to_bytes()
    assert read_back(tier, written.key, *reversed(sizes)) == written.to_bytes()
    assert tier.read([Record(bytes(32), written.buffers)]) == [None]


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (None, "unset or empty"),
        (" ", "unset or empty"),
        (KEYS["A"][4:], "32 bytes in base64"),
        (KEYS["A"].replace("Q", "!"), "32 bytes in base64"),
        ("41" * 32, "32 bytes in base64"),
        ("é" * 44, "32 bytes in base64"),
        (",".join([KEYS["A"]] * 9), "8 at most"),
    ],
)
def test_bad_key_is_refused_and_not_shown(monkeypatch, value, message):
    if value:
        monkeypatch.setenv("KEY_X", value)
    with pytest.raises(ConfigError, match=message) as error:
        secrets_of(keyed("X"))
    assert not value or len(value) < 8 or value[:8] not in str(error.value)
    assert error.value.__context__ is None


def test_key_given_in_place_of_a_name_is_refused_and_not_shown(tmp_path):
    with pytest.raises(ConfigError, match="encryption_key_env") as error:
        fs(tmp_path, encryption_key_env=KEYS["A"])
    assert KEYS["A"][:8] not in str(error.value)
