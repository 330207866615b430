"""`make gpu` runs to its end where only torch, numpy, Triton and pytest can be imported."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
ABSENT = ("vllm", "pydantic", "msgspec", "xxhash", "numba", "psutil", "cachetools", "transformers")


@pytest.mark.slow
def test_report_is_written_and_names_no_host(tmp_path):
    for package in ABSENT:
        (tmp_path / f"{package}.py").write_text("raise ModuleNotFoundError")
    report = tmp_path / "report.md"
    options = ["--report", report, "--select", "capture or deepseek-v4", "--model", ""]
    env = os.environ | {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu", *options], cwd=ROOT, env=env, capture_output=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    text = report.read_text()
    assert "7 tests, 0 failures, 0 errors" in text
    assert text.count("| DeepSeek-V3 |") == 2
    assert platform.node() not in text.split() and str(ROOT) not in text
