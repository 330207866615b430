import json
import shlex
import subprocess
import sys
from importlib.metadata import version

import pytest

from vllm_kv_offload_plugin.cli import _COMMANDS, main

from ..servers import free_port, valkey_server

RAM = {"cpu_bytes_to_use": "1GiB"}
FS = {"type": "fs", "root_dir": "/absent/kv"}
BOUND = ("--maxmemory", "64mb", "--maxmemory-policy", "allkeys-lru")
WHOLE = {"kv_connector": "KVOffloadConnector", "kv_role": "kv_both"}
WHOLE |= {"kv_connector_extra_config": RAM}


@pytest.fixture
def check(capsys):
    """Returns the exit status, and all that was printed."""

    def check(config, *arguments):
        status = main(
            ["check", config if isinstance(config, str) else json.dumps(config), *arguments]
        )
        return status, "".join(capsys.readouterr())

    return check


def test_good_config_tries_its_tiers_leaves_nothing_and_prints_the_flag(check, tmp_path):
    with valkey_server(tmp_path / "valkey", "--requirepass", "hunter2@", *BOUND) as (port, _):
        fs = {"type": "fs", "root_dir": str(tmp_path / "it's new"), "n_read_threads": 4}
        valkey = {"type": "valkey", "url": f"valkey://127.0.0.1:{port}?password=hunter2%40"}
        status, printed = check(RAM | {"secondary_tiers": [fs, valkey]}, "--json")
    report = json.loads(printed)
    assert (status, report["ok"]) == (0, True) and "hunter2" not in printed
    assert [(c["check"], c["status"]) for c in report["checks"]] == [
        ("vLLM", "ok"),
        ("entry point", "ok"),
        ("settings", "ok"),
        ("settings", "warning"),
        ("memory", "ok"),
        ("tier 1:fs", "ok"),
        ("tier 2:valkey", "ok"),
    ]
    flag, value = shlex.split(report["flag"])
    assert flag == "--kv-transfer-config"
    assert json.loads(value)["kv_connector_extra_config"]["secondary_tiers"][0] == fs
    assert [path.name for path in tmp_path.iterdir()] == ["valkey"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_as_editors_save_it(check, tmp_path, encoding):
    file = tmp_path / "config.json"
    file.write_text(json.dumps(WHOLE, indent=2) + "\n", encoding, newline="\r\n")
    assert f"vllm serve MODEL --kv-transfer-config '{json.dumps(WHOLE)}'" in check(str(file))[1]


def test_size_as_in_vllms_flags(check):
    status, printed = check({"cpu_bytes_to_use": "1G", "eviction_policy": "LRU"})
    assert status == 0 and "The pool takes 1 GiB" in printed


@pytest.mark.parametrize(("options", "risk"), [((), "has no maxmemory"), (BOUND[:2], "evicts no")])
def test_valkey_that_will_not_bound_itself_is_named(check, tmp_path, options, risk):
    with valkey_server(tmp_path, *options) as (port, _):
        tier = {"type": "valkey", "url": f"valkey://127.0.0.1:{port}"}
        status, printed = check(RAM | {"secondary_tiers": [tier]})
    assert status == 0 and f"warning tier 1:valkey: The valkey tier's server {risk}" in printed
    assert "Set maxmemory, and maxmemory-policy allkeys-lru." in printed


def test_inside_multi_connector(check):
    children = {"connectors": [{"kv_connector": "OffloadingConnector"}, WHOLE]}
    status, printed = check(
        {"kv_connector": "MultiConnector", "kv_connector_extra_config": children}
    )
    assert status == 0 and 'Add "kv_load_failure_policy": "recompute"' in printed


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"cpu_bytes": 1}, "Did you mean 'cpu_bytes_to_use'"),
        ({"cpu_bytes_to_use": "1PiB"}, "Lower cpu_bytes_to_use"),
        (WHOLE | {"kv_connector": "OffloadingConnector"}, "selects vLLM's own"),
        (WHOLE | {"kv_connector": "LMCacheConnectorV1"}, "does not use this plugin"),
        (WHOLE | {"kv_role": None}, "needs a kv_role"),
        (WHOLE | {"kv_roles": 1}, "Did you mean 'kv_role'"),
        (WHOLE | {"secondary_tiers": []}, "belongs inside kv_connector_extra_config"),
        (WHOLE | {"kv_connector_extra_config": []}, "must be a JSON object"),
        (RAM | {"secondary_tiers": [{"type": "fs", "root_dir": __file__}]}, "can't write in"),
        ("{'cpu_bytes_to_use': 1}", "line 1, column 2. Use straight double quotes"),
        ('{"cpu_bytes_to_use": 1, "cpu_bytes_to_use": 2}', "'cpu_bytes_to_use' twice"),
        ({"cpu_bytes_to_use": 64}, "too small for one block"),
        ({"cpu_bytes_to_use_per_rank": 1}, "covers all of a replica's ranks"),
        (RAM | {"record_trace": "/absent/trace"}, "There is no folder '/absent'"),
        (RAM | {"secondary_tiers": [FS | {"max_bytes": "9PiB"}]}, "Lower max_bytes"),
        (RAM | {"secondary_tiers": [FS | {"access_mode": "read"}]}, "no folder '/absent/kv'"),
        (RAM | {"secondary_tiers": [FS | {"encryption_key_env": "UNSET"}]}, "unset or empty"),
        (RAM | {"tenant_salts_env": "UNSET"}, "TENANT=SALT"),
        ({"kv_connector_module_path": "vllm_kv_offload_plugin"}, "only with --kv-offloading-size"),
        (RAM | {"secondary_tiers": [FS | {"root_dir": "$KV_DIR"}]}, "$KV_DIR was not expanded"),
        ("absent.yaml", "absent.yaml can't be read"),
        ("absent.json", "absent.json can't be read"),
    ],
)
def test_failure_names_the_cause_and_prints_no_flag(check, config, message):
    status, printed = check(config)
    assert status == 1 and message in printed and "vllm serve" not in printed


def test_server_that_is_down_and_a_plugin_that_is_filtered_out(check, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "other")
    tier = {"type": "valkey", "url": f"valkey://127.0.0.1:{free_port()}"}
    status, printed = check(RAM | {"secondary_tiers": [tier]})
    assert status == 1 and "Add kv_offload to it" in printed and "Connection refused" in printed


def test_version_names_ours_vllms_and_the_formats(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    ours, vllms, formats = capsys.readouterr().out.splitlines()
    assert ours == f"vllm-kv-offload-plugin {version('vllm-kv-offload-plugin')}"
    assert (vllms, "reads versions 1 to 3" in formats) == (f"vLLM {version('vllm')}", True)


def test_every_command_has_examples_and_imports_neither_torch_nor_vllm():
    code = f"""
import contextlib, sys
from vllm_kv_offload_plugin.cli import main
for command in {list(_COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
main(["check", {json.dumps(RAM)!r}])
assert not {{"torch", "vllm"}} & set(sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.count("examples:") == printed.count("print only JSON") == len(_COMMANDS)
