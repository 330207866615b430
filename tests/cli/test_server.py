"""`status` and `warm`. tests/engine/test_observing.py runs them on a real server."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from vllm_kv_offload_plugin.cli import main

from ..servers import free_port

HEALTHY = {
    "saved_prefill_seconds_total": 10,
    "loading_seconds_total": 1,
    "device_hit_tokens_total": 100,
    'hit_tokens_total{tier="0:primary"}': 300,
    'hit_tokens_total{tier="1:fs"}': 200,
    'missed_tokens_total{reason="never_seen"}': 400,
    'tiering_up{tier="1:fs"}': 1,
}
NO_LOADS = {'hit_tokens_total{tier="0:primary"}': 0, 'hit_tokens_total{tier="1:fs"}': 0}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        lines = (f"vllm:kv_offload_{name} {value}\n" for name, value in self.server.metrics.items())
        self.reply(200 if self.path == "/metrics" else 404, "".join(lines))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((self.path, body, self.headers["Authorization"]))
        is_refused = body.get("prompt") == "too long"
        self.reply(400 if is_refused else 200, json.dumps({"usage": {"prompt_tokens": 7}}))

    def reply(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.metrics, server.requests = HEALTHY, []
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(capsys):
    return lambda *arguments: (main(list(map(str, arguments))), "".join(capsys.readouterr()))


@pytest.mark.parametrize("form", ["{}", "http://{}/", "http://{}/v1", "http://{}/metrics"])
def test_status_gives_the_time_saved_and_shares_of_all_prompt_tokens(server, run, form):
    status, printed = run("status", form.format(server.address))
    assert status == 0
    assert "Time saved  9.0 s" in printed
    assert "60.0% of 1,000 prompt tokens: device 10.0%, RAM 30.0%, 1:fs 20.0%" in printed


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        ({}, "would not help"),
        ({'missed_tokens_total{reason="evicted"}': 10}, "would not help"),
        ({'missed_tokens_total{reason="evicted"}': 50}, "Raise cpu_bytes_to_use"),
        ({'tiering_up{tier="1:fs"}': 0}, "tier 1:fs is paused"),
        ({'released_requests_total{why="max_hold"}': 5}, "add a replica"),
        (NO_LOADS, "own cache holds all"),
        (NO_LOADS | {"device_hit_tokens_total": 0}, "no prompt repeats"),
    ],
)
def test_status_names_the_change_that_would_gain_most(server, run, change, advice):
    server.metrics = HEALTHY | change
    assert advice in json.loads(run("status", server.address, "--json")[1])["advice"]


def test_status_prints_no_control_character_of_the_servers(server, run):
    server.metrics = HEALTHY | {'tiering_up{tier="2:\x1b[2J"}': 0}
    status, printed = run("status", server.address)
    assert status == 0 and "2:?[2J" in printed and "\x1b" not in printed


def test_watch_outlasts_a_restart(server, run, mocker):
    states = [{}, HEALTHY]

    def sleep(seconds):
        if not states:
            raise KeyboardInterrupt
        server.metrics = states.pop(0)

    mocker.patch("time.sleep", sleep)
    status, printed = run("status", server.address, "--watch")
    assert (status, printed.count("Time saved"), printed.count("no metrics")) == (130, 2, 1)


@pytest.mark.parametrize(
    ("metrics", "message"),
    [({}, "--kv-transfer-config"), (HEALTHY | {"held_requests": "many"}, "Prometheus's format")],
)
def test_status_of_another_server(server, run, metrics, message):
    server.metrics = metrics
    status, printed = run("status", server.address)
    assert status == 1 and message in printed


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("127.0.0.1:{}", "does not answer"),
        ("127.0.0.1:port", "not an address"),
        ("file:///tmp", "not an address"),
        ("me:secret@127.0.0.1:{}", "VLLM_API_KEY"),
    ],
)
def test_bad_address(run, address, message):
    status, printed = run("status", address.format(free_port()))
    assert status == 1 and message in printed and "secret" not in printed


def test_warm_sends_each_kind_of_line_for_one_token(server, run, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    chat = {"messages": [{"role": "user", "content": "a\u2028b"}], "cache_salt": "salt"}
    rows = [{"prompt": "é", "stream": True, "max_tokens": 99}, chat, {"custom_id": 1, "body": chat}]
    text = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "file").write_text(text, encoding="utf-8-sig")
    status, printed = run("warm", server.address, tmp_path / "file", "--concurrency", 1)
    assert status == 0 and "3 prompts, of 21 tokens" in printed
    assert server.requests == [
        ("/v1/completions", {"prompt": "é", "max_tokens": 1}, "Bearer key"),
        *[("/v1/chat/completions", chat | {"max_tokens": 1}, "Bearer key")] * 2,
    ]


def test_warm_goes_on_after_a_refusal_and_names_its_line(server, run, tmp_path):
    (tmp_path / "file").write_text("one\ntoo long\nthree\n")
    status, printed = run("warm", server.address, tmp_path / "file", "--text")
    assert status == 1 and "2 prompts" in printed and "Line 2" in printed


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\nplain', "line 2 is not JSON"),
        (b'[{"prompt": "a"}]', 'line 1 needs either "prompt"'),
        ('{"prompt": "a"}'.encode("utf-16"), "UTF-8"),
        (b"\n", "no prompts"),
    ],
)
def test_warm_sends_nothing_of_a_bad_file(server, run, tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    status, printed = run("warm", server.address, tmp_path / "file")
    assert status == 1 and message in printed and not server.requests
