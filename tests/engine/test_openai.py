"""The main jobs, through the `openai` client and `vllm serve`."""

import json
import shutil
from urllib.request import Request, urlopen

import pytest
from openai import OpenAI
from torch_cpu_platform.tiny_models import word_tokenizer

from vllm_kv_offload_plugin.cli import main

from ..servers import wait_until
from .harness import prompt, server, transfer_config

SALT = "0123456789abcdef"
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.description }} {% endfor %}"
    "{% for message in messages %}w3 {{ message.content or '' }} "
    "{% for call in message.tool_calls or [] %}{{ call.function.name }} {% endfor %}{% endfor %}"
)


def words(count, seed):
    return " ".join(f"w{token}" for token in prompt(count, seed))


def user(count, seed):
    """It takes `count` tokens."""
    return {"role": "user", "content": words(count - 1, seed)}


@pytest.fixture(scope="module")
def served(models, tmp_path_factory):
    """RAM holds 4,096 tokens, half of them the tenant's."""
    folder = tmp_path_factory.mktemp("openai")
    model = shutil.copytree(models / "full", folder / "model")
    word_tokenizer(eos_token="w2047", chat_template=TEMPLATE).save_pretrained(model)
    config = transfer_config(
        cpu_bytes_to_use="8MiB",
        eviction_policy="lru",
        allow_explain=True,
        tenant_quotas={"search": "4MiB"},
        tenant_salts_env="SALTS",
        record_trace=str(folder / "trace"),
    )
    args = {"skip_tokenizer_init": None, "served_model_name": "tiny"}
    args |= {"enable_auto_tool_choice": True, "tool_call_parser": "pythonic"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SALTS", f"search={SALT}")
        with server(model, config, folder / "log", **args) as running:
            running.metrics_at_start = running.metrics()
            yield running


@pytest.fixture
def chat(served):
    """Each request finds the device's cache empty."""

    def chat(messages, body=None, **options):
        served.wipe_device()
        options = {"temperature": 0, "max_tokens": 12} | options
        return client.chat.completions.create(
            model="tiny",
            messages=messages,
            extra_body={"ignore_eos": True, **(body or {})},
            **options,
        )

    served.post("/reset_prefix_cache?reset_external=true")
    with OpenAI(base_url=f"{served.url}/v1", api_key="none", max_retries=0) as client:
        yield chat


def cached(reply):
    details = reply.usage.prompt_tokens_details
    return details.cached_tokens if details else 0


def texts(reply):
    return [choice.message.content for choice in reply.choices]


def test_metrics_are_there_before_the_first_request(served):
    for name, label in [
        ("load_failures_total", ""),
        ("cpu_quarantined_bytes", ""),
        ("lookup_async_delay_seconds_count", ""),
        ("hit_tokens_total", ',tier="0:primary"'),
        ("missed_tokens_total", ',reason="evicted"'),
    ]:
        series = f'vllm:kv_offload_{name}{{engine="0",model_name="tiny"{label}}}'
        assert f"{series} 0.0" in served.metrics_at_start


def test_chat_and_its_next_turn(chat):
    messages = [user(300, "chat")]
    cold, warm = chat(messages, max_tokens=40), chat(messages, max_tokens=40)
    assert (cached(cold), cached(warm), texts(warm)) == (0, 288, texts(cold))
    messages += [{"role": "assistant", "content": texts(cold)[0]}, user(100, "more")]
    uncached = chat(
        messages, {"kv_transfer_params": {"max_load_tokens": 0, "max_offload_tokens": 0}}
    )
    second = chat(messages)
    assert (cached(uncached), cached(second), texts(second)) == (0, 288, texts(uncached))


def test_stream(chat):
    cold = chat([user(300, "stream")])
    *parts, last = chat([user(300, "stream")], stream=True, stream_options={"include_usage": True})
    assert "".join(part.choices[0].delta.content or "" for part in parts) == texts(cold)[0]
    assert cached(last) == 288


@pytest.mark.parametrize(
    ("path", "field", "is_in_stream"),
    [
        ("/v1/completions", "prompt", True),
        ("/v1/chat/completions", "messages", True),
        ("/v1/responses", "input", True),
        ("/v1/messages", "messages", False),
    ],
)
def test_which_endpoints_carry_explain(served, path, field, is_in_stream):
    """As docs/observing.md lists them."""

    def carries(stream):
        body = {field: [user(40, path)] if field == "messages" else words(40, path)}
        body |= {"max_output_tokens" if field == "input" else "max_tokens": 2, "stream": stream}
        body |= {"model": "tiny", "kv_transfer_params": {"explain": True}}
        request = Request(served.url + path, json.dumps(body).encode(), served.headers)
        with urlopen(request, timeout=120) as reply:
            return b'"missed_tokens"' in reply.read()

    assert (carries(stream=False), carries(stream=True)) == (True, is_in_stream)


def test_tools_are_a_shared_prefix_and_a_result_continues_its_call(chat):
    tools = [{"type": "function", "function": {"name": "w9", "description": words(200, "tool")}}]
    call = {"id": "1", "type": "function", "function": {"name": "w9", "arguments": "{}"}}
    asked = [user(100, "question")]
    answered = [*asked, {"role": "assistant", "tool_calls": [call]}]
    answered.append({"role": "tool", "tool_call_id": "1", "content": words(80, "result")})
    cold = chat(answered, {"kv_transfer_params": {"max_offload_tokens": 0}}, tools=tools)
    replies = [chat(each, tools=tools) for each in (asked, [user(50, "other")], answered)]
    assert [cached(reply) for reply in replies] == [0, 192, 288]
    assert texts(replies[-1]) == texts(cold)


def test_several_choices_load_the_prompt_once(chat, served):
    options = {"n": 3, "temperature": 1, "seed": 5}
    cold = chat([user(300, "choices")], **options)
    before = served.metric("vllm:kv_offload_load_bytes_total")
    warm = chat([user(300, "choices")], **options)
    assert (texts(warm), len(set(texts(warm))), cached(warm)) == (texts(cold), 3, 288)
    assert served.metric("vllm:kv_offload_load_bytes_total") - before == 288 * 2048


def test_cancelled_stream_leaves_its_prompt_cached(chat, served):
    with chat([user(300, "cancel")], stream=True, max_tokens=1500) as stream:
        start = "".join(next(stream).choices[0].delta.content or "" for _ in range(4))
    wait_until(lambda: served.metric("vllm:num_requests_running") == 0)
    again = chat([user(300, "cancel")], max_tokens=40)
    assert start and (cached(again), texts(again)[0][: len(start)]) == (288, start)


def test_client_that_claims_a_tenant_cannot_take_its_ram(chat):
    own = [user(1500, "the tenant's")], {"cache_salt": f"{SALT}:user 7"}
    cold = chat(*own)
    claim = {"kv_transfer_params": {"tenant": "search"}, "cache_salt": "search"}
    for number in range(4):
        chat([user(1500, number)], claim)
    assert cached(chat([user(1500, 0)], claim)) == 0
    warm = chat(*own)
    assert (cached(warm), texts(warm)) == (1472, texts(cold))


def test_log_and_trace_have_the_true_sizes(chat, served, capsys):
    chat([user(300, "sizes")])
    assert "A token takes 2 KiB." in served.log.read_text()
    trace = served.log.with_name("trace")
    wait_until(lambda: trace.read_text().endswith("\n"))
    assert main(["plan", str(trace), "--ram", "8MiB", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["blocks"] == 128
