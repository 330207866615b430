import json
import subprocess
import sys

import pytest

from vllm_kv_offload_plugin.admin.bench import TYPICAL_MODELS
from vllm_kv_offload_plugin.cli import main

SMALL = ["--size", "4MiB", "--rounds", "2", "--json"]


def test_copy_and_tier_rows_for_a_model(tmp_path, capsys):
    (tmp_path / "kv").mkdir()
    model = ["--token-bytes", "128KiB", "--layers", "32", "--tp", "2"]
    assert main(["bench", *model, "--tier", str(tmp_path / "kv"), *SMALL]) == 0
    printed = capsys.readouterr()
    assert "A block is 32 layers of 32 KiB." in printed.err
    rows = json.loads(printed.out)
    assert [(row["through"], row["what"]) for row in rows] == [
        *(("HostHandler", what) for what in ("store", "load", "both")),
        *(("1:fs", what) for what in ("write", "read")),
    ]
    assert all(row["rate"] > 0 for row in rows)
    assert not list(tmp_path.rglob("*.kv"))


@pytest.mark.slow
def test_copy_rows_need_only_torch():
    absent = "vllm pydantic msgspec psutil tqdm xxhash cachetools numba".split()  # noqa: SIM905
    code = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    code += f"from vllm_kv_offload_plugin.cli import main; sys.exit(main({['bench', *SMALL]}))"
    rows = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert {row["shape"] for row in rows} == set(TYPICAL_MODELS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "nonsense"], "Check --device"),
        (["--no-copies"], "Add a --tier"),
        (["--tp", "2"], "need --model"),
        (["--layers", "2"], "need each other"),
        (["--model", "/"], "Or give --token-bytes"),
    ],
)
def test_bad_input(capsys, arguments, message):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err
