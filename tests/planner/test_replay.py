"""`kv-offload plan` through the scheduler half, where the stand-ins meet their limits."""

import json
import subprocess
import sys

import pytest

from vllm_kv_offload_plugin.cli import main

BLOCK_BYTES = 512 << 17
FULL = ["--token-bytes", "128KiB"]
MAMBA = [*FULL, "--resume-point-bytes", "64MiB"]


def write_cycle(path, prompts, blocks, block_tokens=512, **more):
    """The same prompts, five times over. A cache that keeps them all hits on 80%."""
    rows = (
        {
            "timestamp": 10_000 * n,
            "input_length": block_tokens * blocks,
            "hash_ids": [blocks * (n % prompts) + block for block in range(blocks)],
            **more,
        }
        for n in range(5 * prompts)
    )
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(prompts, blocks, *arguments, **more):
        trace = write_cycle(tmp_path / "trace", prompts, blocks, **more)
        assert main(["plan", trace, "--json", "--policy", "lru", *map(str, arguments)]) == 0
        (row,) = json.loads(capsys.readouterr().out)
        return row

    return plan


@pytest.mark.parametrize("model", [FULL, MAMBA], ids=["full", "mamba"])
@pytest.mark.parametrize(
    "engine", [[], ["--device-blocks", 9], ["--device-blocks", 9, "--queue", 3]]
)
def test_a_disk_serves_all_that_it_holds(plan, model, engine):
    """With a queue, the lookups are deferred until the disk has answered."""
    row = plan(20, 4, *model, *engine, "--blocks", 30, "--disk", 200 * BLOCK_BYTES)
    assert row["hit_ratio"] < 0.5
    assert row["hit_ratio_with_disk"] == 0.8


def test_a_disk_that_is_too_small_adds_nothing_to_a_cycle(plan):
    row = plan(20, 4, *FULL, "--blocks", 8, "--disk", 60 * BLOCK_BYTES)
    assert row["hit_ratio_with_disk"] == 0


def test_prompts_longer_than_ram_come_from_the_disk(plan):
    row = plan(3, 40, "--token-bytes", "1KiB", "--blocks", 20, "--disk", "1GiB")
    assert row["hit_ratio_with_disk"] == 0.8


@pytest.mark.parametrize("model", [FULL, MAMBA], ids=["full", "mamba"])
def test_the_device_hits_with_next_to_no_ram(plan, model):
    row = plan(5, 4, *model, "--ram", "2MiB", "--device-blocks", 21)
    assert row["hit_ratio"] == 0.8


def test_a_prompt_is_cut_to_what_the_device_holds(plan):
    """One of the device's blocks is for the last token."""
    assert plan(2, 10, "--blocks", 50, "--device-blocks", 6)["hit_ratio"] == 0.4


def test_blocks_of_one_token(plan):
    assert plan(5, 4, "--blocks", 20, "--block-tokens", 1, block_tokens=1)["hit_ratio"] == 0.8


@pytest.mark.parametrize("kinds", [["FULL", "SLIDING_WINDOW"], ["SLIDING_WINDOW"], ["MAMBA"]])
def test_recorded_windows_and_states(plan, kinds):
    groups = [
        {"kind": kind, "block_tokens": 16, "span_tokens": 128 * ("W" in kind), "block_bytes": 4096}
        for kind in kinds
    ]
    row = plan(5, 4, "--ram", "1GiB", "--device-blocks", 6, kv_groups=groups)
    assert row["hit_ratio"] == 0.8


def test_a_replay_imports_neither_torch_nor_vllm(tmp_path):
    arguments = ["plan", write_cycle(tmp_path / "trace", 2, 2), *FULL, "--disk", "1GiB"]
    code = f"import sys; from vllm_kv_offload_plugin.cli import main; main({arguments})\n"
    code += "print({'torch', 'vllm'} & set(sys.modules))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)
    assert "with disk" in printed and printed.endswith("set()\n")
