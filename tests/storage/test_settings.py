import re
import tomllib
from pathlib import Path

import pytest

from vllm_kv_offload_plugin.config import ConfigError
from vllm_kv_offload_plugin.storage import _TIERS, create_tiers, tier


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"root_dir": "/x"}, 'secondary_tiers[0] needs a "type"'),
        ({"type": "disk"}, "'disk' is unknown. Choose one of: fs, mooncake, obj, s3, "),
        ({"type": "fs"}, "root_dir is required"),
        ({"type": "fs", "root_dir": "/x", "max_byte": 1}, "Did you mean 'max_bytes'?"),
        ({"type": "fs", "root_dir": "/x", "max_bytes": 100}, 'at least "1MiB"'),
        ({"type": "fs", "root_dir": "/x", "access_mode": "ro"}, "'readwrite', 'read' or 'write'"),
        ({"type": "s3", "bucket": "s3://name"}, "bucket: String should match"),
        ({"type": "s3", "bucket": "name", "endpoint": "host:9000"}, "expected http://HOST"),
        ({"type": "Absent", "module_path": "json"}, "has no attribute 'Absent'"),
    ],
)
def test_wrong_setting_stops_the_start(entry, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        create_tiers([entry])


@pytest.mark.parametrize(
    "entry", [{"type": "valkey", "url": "valkey://127.0.0.1"}, {"type": "s3", "bucket": "name"}]
)
def test_missing_extra_gives_the_command_that_installs_it(mocker, entry):
    mocker.patch.object(tier, "find_spec", return_value=None)
    with pytest.raises(ConfigError, match=re.escape(f"pip install '.[{entry['type']}]'")):
        create_tiers([entry])


def test_client_whose_private_name_is_used_has_an_upper_bound():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (requirement,) = project["optional-dependencies"]["valkey"]
    assert re.search(r",<\d+\.\d+$", requirement), "a minor release may rename what is private"
    foreign = {
        name
        for file in Path(tier.__file__).parent.rglob("*.py")
        for name in re.findall(r"(?<!\bself)\.(_[a-z]\w*)", file.read_text())
    }
    assert foreign - {"_replace", "_ignored", "_exit"} == {"_sock"}


def test_tier_is_found_by_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "other-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        "[vllm_kv_offload_plugin.tiers]\nother = vllm_kv_offload_plugin.storage.fs:FsTier\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (found,) = create_tiers([{"type": "other", "root_dir": "/x"}])
    assert type(found) is _TIERS.built_in["fs"]


def test_every_setting_is_documented():
    manual = (Path(__file__).parents[2] / "docs/storage.md").read_text()
    names = {name for built in _TIERS.built_in.values() for name in built.Settings.model_fields}
    assert names <= set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE))
