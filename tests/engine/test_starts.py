"""Each kind of model starts and reloads with each of our features.

CI turns all the features on at once. `make starts` also tries each alone, on every release.
"""

import base64
import itertools
import os

import msgspec
import pytest
import zmq

from ..servers import wait_until
from .harness import engine, prompt, transfer_config

KINDS = ("full", "window", "mamba", "mla", "vision", "lora", "speculation")
FEATURES = ("tier", "encryption", "quotas", "canonical_layout", "events", "manager")
_NEED_A_TIER = {"tier", "encryption", "canonical_layout"}
_MODELS = {"window": "swa", "speculation": "full"}
_WITH_IMAGES = {"skip_tokenizer_init": False}
_ARGS = {
    # With one block a step, a cold run rounds exactly as one that resumes at any block.
    "mla": {"dtype": "bfloat16", "block_size": 16, "max_num_batched_tokens": 16, "max_num_seqs": 1},
    "vision": _WITH_IMAGES,
    "lora": _WITH_IMAGES | {"enable_lora": True, "lora_dtype": "bfloat16"},
    "speculation": {
        "async_scheduling": True,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 3},
    },
}


@pytest.fixture(scope="module")
def vision(tmp_path_factory):
    from torch_cpu_platform.tiny_vision import write_vision_model

    write_vision_model(folder := tmp_path_factory.mktemp("vision"))
    return folder


@pytest.fixture
def events(tmp_path):
    with zmq.Context() as context, context.socket(zmq.SUB) as socket:
        socket.connect(f"ipc://{tmp_path}/events")
        socket.subscribe(b"")
        yield socket


def settings_for(features, folder):
    tier = {"type": "fs", "root_dir": str(folder / "kv")}
    if "encryption" in features:
        tier["encryption_key_env"] = "KV_OFFLOAD_KEY"
    settings = {"canonical_layout": "canonical_layout" in features}
    if features & _NEED_A_TIER:
        settings |= {"secondary_tiers": [tier], "load_or_recompute": False}
    if "quotas" in features:
        settings["tenant_quotas"] = {"chat": "32MiB"}
    if "manager" in features:
        settings |= {"spec_module_path": "acme_kv.manager", "spec_name": "InteractiveOnlySpec"}
    return settings


def request_for(kind, llm, folder):
    """Who asks, and a prompt of 385 tokens."""
    from PIL import Image
    from torch_cpu_platform.tiny_vision import IMAGE_TOKEN, IMAGE_TOKENS, write_lora
    from vllm.lora.request import LoRARequest

    tokens = prompt(385, kind)
    if kind == "vision":
        tokens[170 : 170 + IMAGE_TOKENS] = [IMAGE_TOKEN]
        llm = llm.using(image=Image.new("RGB", (32, 32), "red"))
    elif kind == "lora":
        write_lora(folder / "adapter", seed=1)
        llm = llm.using(lora=LoRARequest("adapter", 1, str(folder / "adapter")))
    return llm, tokens


def assert_stores_are_announced(llm, socket):
    from vllm.distributed.kv_events import KVEventBatch

    seeds = itertools.count()

    def is_announced():  # ZeroMQ drops what is published before a subscriber has joined.
        llm.ask(prompt(65, next(seeds)))
        while socket.poll(50):
            batch = msgspec.msgpack.decode(socket.recv_multipart()[2], type=KVEventBatch)
            if any(getattr(event, "medium", None) == "CPU" for event in batch.events):
                return True
        return False

    wait_until(is_announced, 60)


def assert_manager_keeps_batch_jobs_out(llm):
    llm.wipe_device()
    before = llm.metric("vllm:kv_offload_cpu_used_bytes")
    llm.ask(prompt(129, "batch"), tenant="batch")
    llm.wipe_device()
    assert llm.metric("vllm:kv_offload_cpu_used_bytes") == before > 0


@pytest.mark.parametrize(
    "features",
    [
        pytest.param(set(FEATURES), id="all"),
        *(pytest.param({name}, id=name, marks=pytest.mark.extra) for name in FEATURES),
    ],
)
@pytest.mark.parametrize("kind", KINDS)
def test_starts_and_reloads(models, vision, events, tmp_path, monkeypatch, capfd, kind, features):
    monkeypatch.setenv("KV_OFFLOAD_KEY", base64.b64encode(os.urandom(32)).decode())
    model = vision if kind in ("vision", "lora") else models / _MODELS.get(kind, kind)
    args = dict(_ARGS.get(kind, {}))
    if "events" in features:
        from vllm.config import KVEventsConfig

        args["kv_events_config"] = KVEventsConfig(True, "zmq", f"ipc://{tmp_path}/events")
    with engine(model, transfer_config(**settings_for(features, tmp_path)), **args) as llm:
        asker, tokens = request_for(kind, llm, tmp_path)
        cold = asker.ask(tokens, tenant="chat")
        assert cold.cached == 0
        llm.wipe_device()
        assert asker.ask(tokens, tenant="chat") == (cold.tokens, 384)
        if features & _NEED_A_TIER:
            llm.empty_ram()
            assert asker.ask(tokens, tenant="chat") == (cold.tokens, 384)
        if "events" in features:
            assert_stores_are_announced(llm, events)
        if "manager" in features:
            assert_manager_keeps_batch_jobs_out(llm)
    is_encrypted = any(file.read_bytes()[:4] == b"KVOE" for file in tmp_path.rglob("*.kv"))
    assert is_encrypted == ("encryption" in features)
    keeps_its_tp = "canonical_layout has no effect" in "".join(capfd.readouterr())
    assert keeps_its_tp == (kind == "mamba" and "canonical_layout" in features)


@pytest.mark.parametrize("role", ["kv_producer", "kv_both"])
def test_only_a_consumers_role_lets_clients_send_embeddings(vision, capfd, role):
    with engine(vision, transfer_config() | {"kv_role": role}, **_WITH_IMAGES) as llm:
        takes_embeddings = llm.llm.model_config.multimodal_config.enable_mm_embeds
        llm.assert_reloads(385, 384)
    warns = 'needs only "kv_role": "kv_producer"' in "".join(capfd.readouterr())
    assert takes_embeddings == warns == (role == "kv_both")
