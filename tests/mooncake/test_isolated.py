"""Mooncake listens on every interface, so its tests run where loopback is the only one."""

import subprocess
import sys
from pathlib import Path

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tier", pytest.param("engines", marks=pytest.mark.engine)])
def test_against_a_real_master(name):
    for command, lacking in [
        ([*ISOLATED, "true"], "this user may not make a network namespace"),
        ([sys.executable, "-c", "import mooncake.store"], "Mooncake's client needs libibverbs1"),
    ]:
        if subprocess.run(command, capture_output=True).returncode:
            pytest.skip(lacking)
    pytest_there = [*ISOLATED, sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    file = Path(__file__).with_name(f"isolated_{name}.py")
    subprocess.run([*pytest_there, str(file)], cwd=file.parents[2], check=True, timeout=900)
