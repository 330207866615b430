import json
import subprocess
import sys

import pytest

from vllm_kv_offload_plugin.cli import main
from vllm_kv_offload_plugin.cli.bench import SHAPES, page_shapes

from ..planner.test_plan import WINDOWS, config

SMALL = ["--size", "4MiB", "--rounds", "2", "--json"]


def test_copy_and_tier_rows_for_a_model(tmp_path, capsys):
    (tmp_path / "kv").mkdir()
    model = ["--model", config(tmp_path, WINDOWS), "--tp", "2"]
    assert main(["bench", *model, "--tier", str(tmp_path / "kv"), *SMALL]) == 0
    printed = capsys.readouterr()
    assert "layers of 32 KiB, as estimated from config.json" in printed.err
    rows = json.loads(printed.out)
    assert [(row["through"], row["what"]) for row in rows] == [
        *(("HostHandler", what) for what in ("store", "load", "both")),
        *(("1:fs", what) for what in ("write", "read")),
    ]
    assert all(row["rate"] > 0 for row in rows)
    assert not list(tmp_path.rglob("*.kv"))


def test_shapes(tmp_path):
    assert page_shapes(config(tmp_path, {}), 16, None, 1) == SHAPES["Llama-3.1-8B"]
    assert page_shapes(config(tmp_path, {}), 16, "fp8", 16) == [(32, 4096)]


@pytest.mark.slow
def test_copy_rows_need_only_torch():
    absent = "vllm pydantic msgspec psutil tqdm xxhash cachetools numba".split()  # noqa: SIM905
    code = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    code += f"from vllm_kv_offload_plugin.cli import main; sys.exit(main({['bench', *SMALL]}))"
    rows = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert {row["shape"] for row in rows} == set(SHAPES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--device", "nonsense"], "Check --device"),
        (["--no-copies"], "Add a --tier"),
        (["--tp", "2"], "need --model"),
    ],
)
def test_bad_input(capsys, arguments, message):
    assert main(["bench", *arguments]) == 1
    assert message in capsys.readouterr().err
