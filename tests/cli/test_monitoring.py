import json
import shutil
import subprocess
from pathlib import Path

import pytest

from vllm_kv_offload_plugin.cli import main

from ..servers import program


@pytest.mark.parametrize(
    "command", ["check config prometheus.yml", "test rules alerts_test.yaml"], ids=["valid", "fire"]
)
def test_alert_rules_pass_promtool(tmp_path, command):
    promtool = program("promtool", is_required=False)
    assert main(["monitoring", str(tmp_path)]) == 0
    shutil.copy(Path(__file__).with_name("alerts_test.yaml"), tmp_path)
    subprocess.run([promtool, *command.split()], cwd=tmp_path, check=True)


def test_it_makes_the_folder_and_can_be_repeated(tmp_path, capsys):
    folder = tmp_path / "new" / "my files"
    assert main(["monitoring", str(folder)]) == 0
    assert f"--config.file '{folder}/prometheus.yml'" in capsys.readouterr().out
    assert main(["monitoring", str(folder), "--json"]) == 0
    assert set(json.loads(capsys.readouterr().out)["files"]) == set(map(str, folder.iterdir()))


def test_an_edited_file_is_kept(tmp_path, capsys):
    (tmp_path / "dashboard.json").write_text("mine")
    assert main(["monitoring", str(tmp_path)]) == 1
    assert "dashboard.json differs" in capsys.readouterr().err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_file_is_no_folder(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert main(["monitoring", str(tmp_path / "file")]) == 1
    assert "Give another folder" in capsys.readouterr().err
