"""The README's first command, from a wheel outside the checkout, on a model that takes images."""

import base64
import io
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from ..servers import free_port, program, wait_until
from .harness import Answer, Server, prompt
from .test_features import noise
from .test_install import ROOT, run, source

_TEMPLATE = "{% for part in messages[0].content %}{{ part.text or ' w0 ' }}{% endfor %}"
_FOR_A_CPU = (
    "--enforce-eager --dtype float32 --block-size 32 --max-model-len 512 --host 127.0.0.1 "
    "--kv-cache-memory-bytes 16777216 --enable-prompt-tokens-details "
    "--chat-template-content-format openai"
)


@contextmanager
def serve(folder):
    """Only the sizes and the tier's place differ from the README's."""
    text = re.search(r"--kv-transfer-config '(.*?)'", (ROOT / "README.md").read_text(), re.S)[1]
    text = re.sub(r"\d+[GT]iB", "128MiB", text).replace("/mnt/kv", str(folder / "kv"))
    port, log = free_port(), folder / "log"
    command = [Path(sys.executable).with_name("vllm"), "serve", "model", "--port", str(port)]
    command += ["--kv-transfer-config", text, "--chat-template", _TEMPLATE, *_FOR_A_CPU.split()]
    env = os.environ | {"PYTHONPATH": f"{folder / 'site'}:{ROOT / 'examples/cpu-platform'}"}
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True
        )

    def is_up():
        assert process.poll() is None, log.read_text()[-6000:]
        return "Application startup complete" in log.read_text()

    try:
        wait_until(is_up, 400)
        yield Server(port, log)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def look(served, seed, **options):
    """The image takes tokens 220 to 283 of 290."""

    def words(count):
        return {"type": "text", "text": " ".join(f"w{token}" for token in prompt(count, "text"))}

    noise(seed).save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    content = [words(220), {"type": "image_url", "image_url": {"url": url}}, words(6)]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 8, "temperature": 0}
    body |= {"ignore_eos": True, "return_token_ids": True, **options}
    return Answer.of(served.post("/v1/chat/completions", body))


@pytest.mark.extra
def test_same_image_hits_from_the_disk_after_a_restart_and_another_misses(tmp_path):
    from torch_cpu_platform.tiny_vision import write_vision_model

    write_vision_model(tmp_path / "model")
    (tmp_path / "kv").mkdir()
    install = ("pip", "install", "--no-deps", "--python", sys.executable, "--target", "site")
    run(program("uv"), *install, source("wheel", tmp_path), cwd=tmp_path)
    with serve(tmp_path) as served:
        colds = [look(served, 1), look(served, 2, cache_salt="cold")]
        wait_until(lambda: served.metric("vllm:kv_offload_tiering_write_bytes_total"))
    assert [cold.cached for cold in colds] == [0, 0]
    assert colds[0].tokens != colds[1].tokens
    with serve(tmp_path) as served:
        # First: once the device has the text, the rest is less than `tier_min_tokens`.
        assert look(served, 1) == (colds[0].tokens, 288)
        assert look(served, 2) == (colds[1].tokens, 192)
