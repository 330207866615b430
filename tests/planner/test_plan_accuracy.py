"""The planner beside vLLM's own scheduler, on one trace."""

import json
import random
import re
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from vllm_kv_offload_plugin.cache.forecast.other_sizes import OtherSizes
from vllm_kv_offload_plugin.cache.sizes import KVSizes
from vllm_kv_offload_plugin.cli import main
from vllm_kv_offload_plugin.planner.replay import Replay
from vllm_kv_offload_plugin.planner.trace import read_trace

pytestmark = pytest.mark.slow
DEVICE_PERCENT, RAM_PERCENT, QUEUES = 5, 5, ("0", "64")


def agents(requests, at_a_time):
    """Few long conversations are open at a time, so that one load takes much of the device."""
    rng, new, chats = random.Random(0), count(), [[] for _ in range(at_a_time)]
    for number in range(requests):
        chat = rng.choice(chats)
        if rng.random() < 0.05:
            chat.clear()
        chat += [next(new) for _ in range(rng.randint(1, 3) if chat else rng.randint(10, 40))]
        yield {"timestamp": 1000 * number, "input_length": 512 * len(chat), "hash_ids": [*chat]}


def agents_trace(folder, requests, at_a_time=12):
    trace = folder / "agents.jsonl"
    trace.write_text("".join(json.dumps(row) + "\n" for row in agents(requests, at_a_time)))
    return trace


def test_planner_is_within_a_point_of_the_scheduler(tmp_path, capsys):
    trace = agents_trace(tmp_path, 1500)
    sizes = ["--device", str(DEVICE_PERCENT), "--ram", str(RAM_PERCENT), "--queues", *QUEUES]
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.traces", trace, "--only", "ours", *sizes],
        cwd=Path(__file__).parents[2],
        text=True,
        timeout=600,
    )
    measured = list(map(float, re.findall(r"ours +([\d.]+)%", printed)))

    blocks = read_trace(trace, None).unique_blocks
    device, ram = (str(blocks * percent // 100) for percent in (DEVICE_PERCENT, RAM_PERCENT))
    planned = []
    for queue in QUEUES:
        sizes = ["--device-blocks", device, "--blocks", ram, "--queue", queue]
        main(["plan", str(trace), *sizes, "--json"])
        planned += [100 * row["hit_ratio"] for row in json.loads(capsys.readouterr().out)]
    assert planned == pytest.approx(measured, abs=1)


def test_larger_steps_cost_hits_since_spills_need_a_larger_margin(tmp_path, capsys):
    trace = agents_trace(tmp_path, 500)

    def planned(*step):
        main(["plan", str(trace), "--device-blocks", "300", "--blocks", "200", *step, "--json"])
        return json.loads(capsys.readouterr().out)[0]["hit_ratio"]

    assert planned("--max-num-batched-tokens", "8192") == planned()
    assert planned("--max-num-batched-tokens", "65536") < planned() - 0.01


def test_running_estimate_is_near_the_planner(tmp_path, mocker):
    trace, sizes = read_trace(agents_trace(tmp_path, 3000, 60), None), KVSizes.by_hand(1, 0, 512)
    replay, spy = Replay(trace, sizes, 700, 0, 8192), mocker.spy(OtherSizes, "hit_ratios")

    def planned(blocks):
        return replay.run(blocks * 512, {}, 0, lambda: None).hit_blocks * 512 / trace.prompt_tokens

    planned(1200)
    estimates = spy.spy_return
    assert estimates == pytest.approx({f: planned(int(1200 * f)) for f in (0.5, 2, 4)}, abs=0.05)
