"""Every way to stop an engine leaves its answered prompts in the tiers, and nothing else."""

import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from itertools import count
from pathlib import Path

import psutil
import pytest

from ..servers import has_ended, wait_until
from .forks import FORKS, run_vllm
from .harness import ENGINE_ARGS, Answer, engine, flags, prompt, server, transfer_config

LENGTH, STORED = 300, 288
_SCRIPT = """
import json, sys
from vllm import LLM, SamplingParams

if __name__ == "__main__":
    model, args, prompts = json.loads(sys.argv[1])
    llm = LLM(model, **args)
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=8, ignore_eos=True))
    print("answers", json.dumps([output.outputs[0].token_ids for output in outputs]))
"""


@pytest.fixture(autouse=True)
def default_shutdown(monkeypatch):
    monkeypatch.delenv("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", raising=False)


def by_sigterm(model, config, prompts, folder):
    with server(model, config, folder / "log") as served:
        with ThreadPoolExecutor(len(prompts)) as clients:
            answers = list(clients.map(served.ask, prompts))
        served.process.terminate()
        served.process.join(60)
        assert not served.process.is_alive()
    return [answer.tokens for answer in answers]


def by_the_end_of_a_batch(model, config, prompts, folder):
    body = {"model": str(model), "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    request = {"method": "POST", "url": "/v1/completions"}
    lines = [
        request | {"custom_id": str(n), "body": body | {"prompt": tokens, "return_token_ids": True}}
        for n, tokens in enumerate(prompts)
    ]
    (folder / "in").write_text("\n".join(map(json.dumps, lines)))
    command = ["run-batch", "--model", str(model), "-i", f"{folder}/in", "-o", f"{folder}/out"]
    process = FORKS.Process(
        target=run_vllm, args=(command + flags(config), {}, folder / "log", False)
    )
    process.start()
    process.join(400)
    assert process.exitcode == 0, (folder / "log").read_text()[-6000:]
    replies = map(json.loads, (folder / "out").read_text().splitlines())
    return [reply["response"]["body"]["choices"][0]["token_ids"] for reply in replies]


def by_the_end_of_a_script(model, config, prompts, folder):
    (folder / "script.py").write_text(_SCRIPT)
    inputs = [{"prompt_token_ids": tokens} for tokens in prompts]
    given = [str(model), ENGINE_ARGS | {"kv_transfer_config": config}, inputs]
    printed = subprocess.check_output(
        [sys.executable, folder / "script.py", json.dumps(given)], text=True, timeout=400
    )
    return json.loads(printed.partition("\nanswers ")[2].partition("\n")[0])


def test_slow_tier_gets_every_answered_prompt_however_the_engine_stops(
    models, tmp_path, monkeypatch
):
    """Each stop finds a backlog of about eight seconds."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)
    tier = {"type": "SlowTier", "module_path": "tests.engine.slow_tier", "root_dir": str(tmp_path)}
    config = transfer_config(secondary_tiers=[tier], load_or_recompute=False)
    stops = {
        stop: [prompt(LENGTH, f"{stop.__name__} {n}") for n in range(32)]
        for stop in (by_sigterm, by_the_end_of_a_batch, by_the_end_of_a_script)
    }
    cold = {stop: stop(models / "full", config, own, tmp_path) for stop, own in stops.items()}
    with engine(models / "full", config) as later:
        later.llm.collective_rpc("overwrite_kv_cache")
        for stop, prompts in stops.items():
            answers = [later.ask(tokens) for tokens in prompts]
            assert answers == [(tokens, STORED) for tokens in cold[stop]], stop.__name__


def load_until_it_stops(served, stop, seeds):
    """Returns the answers by their prompts' seeds."""
    answers = {}

    def client():
        with suppress(OSError, HTTPException):
            for seed in seeds:
                reply = served.complete(prompt(LENGTH, seed))
                if reply["choices"][0]["finish_reason"] == "length":  # Or the stop has aborted it.
                    answers[seed] = Answer.of(reply).tokens

    with ThreadPoolExecutor(4) as threads:
        clients = [threads.submit(client) for _ in range(4)]
        wait_until(lambda: len(answers) >= 8, 120)
        time.sleep(random.Random(min(answers)).random() / 2)
        stop()
        for each in clients:
            each.result()
    return answers


@pytest.mark.extra
@pytest.mark.parametrize("is_killed", [False, True], ids=["SIGTERM", "SIGKILL"])
def test_twenty_restarts_under_load(models, tmp_path, is_killed):
    config = transfer_config(secondary_tiers=[{"type": "fs", "root_dir": str(tmp_path / "kv")}])
    seeds, answers, family, shared = count(), {}, [], set(Path("/dev/shm").iterdir())

    def stop():
        if not is_killed:
            served.process.terminate()
        for process in family if is_killed else ():
            # Every other time the helper outlives its worker.
            if restart % 2 or "helper" not in " ".join(process.cmdline()):
                process.kill()

    for restart in range(21):
        with server(models / "full", config, tmp_path / f"log {restart}") as served:
            assert not list((tmp_path / "kv/kv-offload-v1/tmp").iterdir())
            served.post("/collective_rpc", {"method": "overwrite_kv_cache"})
            for seed, tokens in answers.items():
                answer = served.ask(prompt(LENGTH, seed))
                assert answer.tokens == tokens
                assert is_killed or answer.cached == STORED, f"restart {restart}"
            top = psutil.Process(served.process.pid)
            family = [*top.children(recursive=True), top]
            answers = load_until_it_stops(served, stop, seeds)
            wait_until(lambda: all(has_ended(each.pid) for each in family), 60)  # noqa: B023
    # A killed vLLM leaves Python's semaphores and its own queues, with or without a connector.
    left = {path.name for path in set(Path("/dev/shm").iterdir()) - shared}
    assert not {name for name in left if not (is_killed and name.startswith(("psm_", "sem.mp")))}
