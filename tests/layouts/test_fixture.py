"""The fixture is what the installed vLLM allocates, and covers what it is meant to."""

import json
import subprocess
import sys

import pytest

from .cases import RECIPES, RELEASE
from .fixture import CASES, PATH

pytestmark = pytest.mark.slow

ROOT = PATH.parents[2]
TENSORS = [(case, tensor) for case in CASES for group in case.groups for tensor in group.tensors]


def python(*args):
    done = subprocess.run(
        [sys.executable, *args], cwd=ROOT, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def by_name(path):
    return {case["name"]: case for case in map(json.loads, path.read_text().splitlines())}


@pytest.mark.skipif(RELEASE > "0.35", reason="the fixture has no line from this release")
def test_the_installed_vllm_allocates_what_is_recorded(tmp_path):
    output = tmp_path / "layouts.jsonl"
    # In a process of its own, since the H100 must be in place before vLLM is imported.
    printed = python("-m", "tests.layouts", "--output", output).splitlines()

    ours = {name for name, recipe in RECIPES.items() if recipe.release == RELEASE}
    assert ours and ours <= set(printed)
    fresh, recorded = by_name(output), by_name(PATH)
    for name in sorted(ours):
        assert fresh[name] == recorded[name], f"{name} differs: run `python -m tests.layouts`"


def test_each_recipe_is_recorded_as_it_asks():
    assert [case.name for case in CASES] == list(RECIPES)
    for case, recipe in zip(CASES, RECIPES.values(), strict=True):
        assert case.specs_from == f"vLLM {recipe.release}"
        assert recipe.layout in (None, case.layout)
        assert recipe.backend in (None, *case.backends)


def test_it_covers_the_model_families():
    assert len({case.model for case in CASES if case.specs_from == "vLLM 0.35"}) >= 15
    for family in (
        *("llama", "qwen3.5", "qwen3-next", "gemma", "gpt-oss", "deepseek-v3.2", "deepseek-v4"),
        *("kimi-linear", "nemotron-h", "jamba"),
    ):
        assert any(case.model.startswith(family) for case in CASES), family


def test_it_covers_every_layout():
    from vllm.v1.kv_cache_layout import KVCacheLayout

    assert {case.layout for case in CASES} == {layout.name for layout in KVCacheLayout}


def test_it_covers_fp8_tp_and_block_sizes():
    assert {RECIPES[case.name].kv_dtype for case in CASES} >= {"auto", "fp8"}
    assert {RECIPES[case.name].tp for case in CASES} >= {1, 2, 4, 8}
    assert {group.block_tokens for case in CASES for group in case.groups} >= {16, 64, 256, 512}


def test_it_covers_shared_padded_and_split_pages():
    assert any(group.aliases for case in CASES for group in case.groups)
    assert any(tensor.shape[0] > case.num_blocks for case, tensor in TENSORS)
    assert any(
        tensor.page_bytes > tensor.content_bytes and tensor.kernel_blocks > 1
        for case, tensor in TENSORS
        if case.model == "deepseek-v4" and RECIPES[case.name].block_size == 512
    )


def test_the_fixture_needs_no_vllm():
    code = "import sys, tests.layouts.fixture; print('vllm' in sys.modules)"
    assert python("-c", code).split() == ["False"]
