"""`check` takes what operators have at hand, and vLLM's own parser reads it."""

import json
import re
import shlex
from pathlib import Path

import pytest

from vllm_kv_offload_plugin.admin import checks
from vllm_kv_offload_plugin.cli import check, main
from vllm_kv_offload_plugin.planner.ask_vllm import Vllm

from ..layouts.configs import CONFIGS
from .test_check import WHOLE

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
FLAG = f"--kv-transfer-config {shlex.quote(json.dumps(WHOLE))}"
MODULE = json.dumps({"kv_connector_module_path": "vllm_kv_offload_plugin"})
YAML = """# vllm serve --config serve.yaml
model: llama
kv-transfer-config:
  kv_connector: KVOffloadConnector
  kv_role: kv_both
  kv_connector_extra_config: {cpu_bytes_to_use: 1GiB}
"""


@pytest.fixture(scope="module", autouse=True)
def one_vllm(tmp_path_factory):
    """In a folder with a model called `llama`, or `MODEL` as in the docs."""
    folder, vllm = tmp_path_factory.mktemp("launch"), Vllm()
    for name in ("llama", "MODEL"):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(CONFIGS["llama-3.1-8b"]))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(check, "Vllm", lambda: vllm)
        patch.setattr(vllm, "close", lambda: None)
        yield
    vllm.close()


@pytest.fixture
def checked(capsys):
    def checked(*arguments):
        status = main(["check", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    return checked


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("serve.yaml", YAML),
        ("serve.yml", "\ufeff" + YAML.replace("\n", "\r\n")),
        ("serve.txt", YAML),
        ("serve.sh", f"#!/bin/sh\n# vllm serve old\nvllm serve llama \\\n {FLAG}\n"),
        ("batch", f'vllm run-batch -i in.jsonl -o "out 1.jsonl" --model llama {FLAG}'),
        ("windows.sh", f"vllm serve llama \\\r\n  {FLAG}  # The cache.\r\n"),
        ("lines.sh", f"vllm serve llama --kv-transfer-config '{json.dumps(WHOLE, indent=1)}'"),
    ],
)
def test_file(checked, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    status, printed = checked(tmp_path / name)
    assert status == 0 and FLAG in printed and "A token takes 128 KiB" in printed


@pytest.mark.parametrize(
    ("content", "status", "message"),
    [
        (YAML.replace("model: llama\n", ""), 0, FLAG),
        (YAML.replace("  kv_role", "\tkv_role"), 1, 'serve.yaml", line 5, column 1'),
        ("\n", 1, "is empty"),
    ],
)
def test_yaml_that_lacks_something(checked, tmp_path, content, status, message):
    (tmp_path / "serve.yaml").write_text(content)
    found, printed = checked(tmp_path / "serve.yaml")
    assert found == status and message in printed


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("ours.sh", (ROOT / "examples/serve.sh").read_text(), "a shell script"),
        ("wrapper", '#!/bin/sh\nexec "$VLLM" serve "$@"', "a shell script"),
        ("arguments", f'vllm serve llama "$@" {FLAG}', "a shell script"),
        ("redirection", f"vllm serve llama {FLAG} 2>&1", "a shell script"),
        ("variable", f"PORT=1 vllm serve llama {FLAG}", "a shell script"),
        ("two", f"vllm serve llama {FLAG}\nvllm serve other", "a shell script"),
        ("ours.yaml", (ROOT / "examples/kubernetes.yaml").read_text(), "a Kubernetes manifest"),
        ("pod.json", '{"apiVersion": "v1", "kind": "Pod"}', "a Kubernetes manifest"),
        ("compose.yaml", "services:\n  engine:\n    command: llama", "a Compose file"),
        ("Dockerfile", "FROM base\nCMD vllm serve llama", "a Dockerfile"),
        ("vllm.service", "[Service]\nExecStart=vllm serve llama", "a systemd unit"),
    ],
    ids=lambda value: value[:12],
)
def test_file_that_only_holds_a_command_is_named(checked, tmp_path, name, content, kind):
    (tmp_path / name).write_text(content)
    status, printed = checked(tmp_path / name)
    assert status == 1 and f"{name} is {kind}" in printed and "put `kv-offload check`" in printed


def test_check_goes_before_a_command_as_a_shell_passes_it(checked):
    words = ["--kv-transfer-config", json.dumps(WHOLE), "--served-model-name", "it's $5 #1"]
    for command in (["serve", "llama"], ["run-batch", "-i", "in", "-o", "out", "--model", "llama"]):
        status, printed = checked("--replicas", 2, "/opt/bin/vllm", *command, *words)
        assert status == 0 and "takes 2 GiB" in printed and "A token takes 128 KiB" in printed


def test_command_with_dotted_flags_in_one_argument_or_in_many(checked):
    command = "vllm serve llama --kv-cache-dtype fp8 --kv-transfer-config.kv_role kv_both "
    command += "--kv-transfer-config.kv_connector=KVOffloadConnector "
    command += "--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use 1GiB -dp 2"
    status, printed = checked(command)
    assert status == 0 and FLAG in printed and "A token takes 64 KiB" in printed
    assert "The pool takes 2 GiB" in printed
    assert checked(*command.split()) == (status, printed)


@pytest.mark.parametrize(
    "arguments",
    [
        (MODULE, "--kv-offloading-size", 1.5),
        ("vllm", "serve", "llama", "--kv-offloading-size", 1.5, "--kv-transfer-config", MODULE),
    ],
)
def test_kv_offloading_size(checked, arguments):
    status, printed = checked(*arguments)
    assert status == 0 and "The pool takes 1.5 GiB" in printed


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("vllm serve llama", "does not use this plugin"),
        (f"vllm serve llama {FLAG} --kv-offloading-size 1", "--kv-offloading-size sets that name"),
        (f"vllm serve llama {FLAG} --tensor-parallel 2 --typo", "unrecognized arguments: --typo"),
        (f"vllm serve llama {FLAG[:-1]}", "a quote that is not closed"),
        (f"vllm serve llama {FLAG.replace('1GiB', '1MiB')}", "too small for one chunk of 64"),
        ("vllm serve llama " + FLAG.replace('"1GiB"', '"1GiB", "block_size": 100'), "multiple of"),
    ],
)
def test_failure_names_the_cause(checked, command, message):
    status, printed = checked(command)
    assert status == 1 and message in printed


def test_model_that_cannot_be_sized_is_only_a_warning(checked):
    status, printed = checked(f"vllm serve /absent/model {FLAG}")
    assert status == 0 and "warning pool: Only the start will show" in printed


def documented():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for number, block in enumerate(re.findall(r"```\w+\n(.*?)```", page.read_text(), re.S)):
            is_command = re.search(r"vllm serve MODEL --kv-\S+ ['\d]", block)
            if is_command or (block.startswith("{") and "cpu_bytes_to_use" in block):
                yield pytest.param(block, id=f"{page.name} {number}")


@pytest.mark.parametrize("block", [*documented(), ROOT / "examples/serve.sh"])
def test_every_configuration_in_the_docs_passes(checked, tmp_path, monkeypatch, block):
    """With this host's sizes and folders. Its servers are made up, so none is contacted."""
    text = block if isinstance(block, str) else block.read_text().replace('"$@" ', "")
    text = text[max(text.rfind("vllm serve"), 0) :]
    text = re.sub(r'"\d+[GT]iB"', '"64MiB"', text).replace("offloading-size 8", "offloading-size 1")
    text = re.sub(r'"root_dir": "[^"]*"', f'"root_dir": "{tmp_path}"', text)
    (tmp_path / "config").write_text(re.sub(r"HuggingFaceTB/\S+", "MODEL", text))
    monkeypatch.setenv("KV_OFFLOAD_KEY", "A" * 43 + "=")
    real = checks._check_tier
    monkeypatch.setattr(checks, "_check_tier", lambda t: real(t) if ":fs" in t.name else "")
    status, printed = checked(tmp_path / "config")
    assert status == 0 and "warning" not in printed, printed
