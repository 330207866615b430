"""Each way to install, into a new environment outside the checkout that has only vLLM."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from ..servers import program

ROOT = Path(__file__).parents[2]
RELOAD = """
import sys
from vllm import LLM, SamplingParams

config = {"kv_connector": "KVOffloadConnector", "kv_role": "kv_producer",
          "kv_connector_extra_config": {"cpu_bytes_to_use": "64MiB"}}
llm = LLM(sys.argv[1], kv_transfer_config=config, enforce_eager=True, dtype="float32",
          block_size=32, max_model_len=512, kv_cache_memory_bytes=16 << 20,
          skip_tokenizer_init=True)
answers = []
for _ in range(2):
    sampling = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, detokenize=False)
    (output,) = llm.generate({"prompt_token_ids": list(range(3, 303))}, sampling, use_tqdm=False)
    answers.append(output.outputs[0].token_ids)
    assert llm.reset_prefix_cache()
    llm.collective_rpc(lambda worker: [cache.fill_(12) for cache in worker.model_runner.kv_caches])
print("reloaded", output.num_cached_tokens, answers[0] == answers[1])
"""


def run(*command, cwd):
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    env["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


def source(kind, folder):
    """Builds write into their folder, so they get a copy."""
    if kind == "git":
        return f"git+file://{ROOT}"
    ignored = shutil.ignore_patterns(".*", "*.egg-info", "build", "dist", "__pycache__")
    run(program("uv"), "build", shutil.copytree(ROOT, folder / "copy", ignore=ignored), cwd=folder)
    (built,) = (folder / "copy/dist").glob("*.whl" if kind == "wheel" else "*.tar.gz")
    if kind == "wheel":
        names = zipfile.ZipFile(built).namelist()
        assert (
            built.name.endswith("-py3-none-any.whl") and "vllm_kv_offload_plugin/py.typed" in names
        )
        assert all(name.startswith("vllm_kv_offload_plugin") for name in names)
    return built


@pytest.mark.parametrize(
    "kind", ["wheel", *(pytest.param(kind, marks=pytest.mark.extra) for kind in ("sdist", "git"))]
)
def test_installs_upgrades_nothing_and_reloads_a_prompt(models, tmp_path, kind):
    uv, python = program("uv"), tmp_path / "env/bin/python"
    platform = shutil.copytree(ROOT / "examples/cpu-platform", tmp_path / "platform")

    def install(*packages):
        run(uv, "pip", "install", "--python", python, *packages, cwd=tmp_path)
        return set(run(uv, "pip", "freeze", "--python", python, cwd=tmp_path).splitlines())

    run(uv, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    try:
        before = install(f"vllm=={version('vllm')}", platform)
        after = install(source(kind, tmp_path))
        assert before < after
        added = {re.match(r"[\w-]+", line)[0] for line in after - before}
        assert added <= {"vllm-kv-offload-plugin", "xxhash"}
        check = (python.with_name("kv-offload"), "check", '{"cpu_bytes_to_use": "64MiB"}')
        assert "vllm serve MODEL" in run(*check, cwd=tmp_path)
        run(python.with_name("kv-offload"), "monitoring", "watch", cwd=tmp_path)
        assert '"panels"' in (tmp_path / "watch/dashboard.json").read_text()
        assert "reloaded 288 True" in run(python, "-c", RELOAD, models / "full", cwd=tmp_path)
    finally:
        shutil.rmtree(tmp_path / "env")
