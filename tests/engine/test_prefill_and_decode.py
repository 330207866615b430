"""Two ranks prefill, and one decodes. Their KV goes through an encrypted folder."""

import base64
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from ..recipes import recipe
from .harness import Answer, prompt, server


@pytest.fixture(scope="module")
def servers(models, tmp_path_factory):
    folder, key = tmp_path_factory.mktemp("split"), base64.b64encode(os.urandom(32)).decode()
    sizes = {"cpu_bytes_to_use": "128MiB", "max_bytes": "1GiB"}
    config = recipe("Split prefill and decode", root_dir=str(folder / "cache"), **sizes)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KV_OFFLOAD_KEY", key)
        with (
            server(models / "full", config, folder / "prefill.log", tensor_parallel_size=2) as one,
            server(models / "full", config, folder / "decode.log", fresh=True) as other,
        ):
            yield one, other
            assert key not in one.log.read_text() + other.log.read_text()
    kinds = {file.read_bytes()[:4] for file in folder.rglob("*.kv") if "0" * 46 not in file.stem}
    assert kinds == {b"KVOE"}


def cold_tokens(decode, tokens):
    answer = Answer.of(decode.complete(tokens, max_load_tokens=0, max_offload_tokens=0))
    assert answer.cached == 0
    decode.wipe_device()
    return answer.tokens


def hand_over(servers, tokens):
    prefill, decode = servers
    prefill.complete(tokens, 1)
    return Answer.of(decode.complete(tokens, await_prefill=True))


def test_decode_engine_loads_what_the_prefill_engine_has_just_computed(servers):
    prompts = [prompt(length, "split") for length in (385, 700, 1025, 1900)]
    cold = [cold_tokens(servers[1], tokens) for tokens in prompts]
    with ThreadPoolExecutor(2) as clients:
        answers = list(clients.map(lambda tokens: hand_over(servers, tokens), prompts))
    assert answers == list(zip(cold, (384, 672, 1024, 1888), strict=True))


def test_next_turns_prefill_loads_the_decode_engines_answer(servers):
    prefill, decode = servers
    first = prompt(300, "turns")
    history = first + decode.ask(first, 100).tokens + prompt(20, "question")
    decode.wipe_device()  # Returns once its writes have landed.
    assert prefill.ask(history) == (cold_tokens(decode, history), 384)
