"""Real vLLM engines, on the CPU platform."""

import json
import os
import random
import re
import signal
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from urllib.error import URLError
from urllib.request import Request, urlopen

import psutil
import pytest

from ..servers import free_port, wait_until
from .forks import FORKS, run_vllm

BLOCK_TOKENS = {"full": 32, "swa": 32, "mamba": 64}  # vLLM grows a block to hold a Mamba state.
LENGTHS = (383, 384, 385, 700, 1025)
_ROOT = Path(__file__).parents[2]
ENGINE_ARGS = {
    "enforce_eager": True,
    "dtype": "float32",
    "block_size": 32,
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 16 << 20,
    "enable_prefix_caching": True,
    "skip_tokenizer_init": True,
    "worker_extension_cls": "tests.engine.harness.Overwriter",
}


class Overwriter:
    def overwrite_kv_cache(self):
        """Or what is left in the device's blocks would pass for a load."""
        import torch

        for cache in self.model_runner.kv_caches:
            for tensor in [cache] if isinstance(cache, torch.Tensor) else cache:
                raw = torch.empty(0, dtype=torch.uint8, device=tensor.device)
                raw.set_(tensor.untyped_storage()).fill_(0x41)

    def digest_pages(self):
        """Of the blocks that were written since `overwrite_kv_cache`."""
        import torch

        pages = [page for cache in self.model_runner.kv_caches for page in cache.view(torch.uint8)]
        return [zlib.crc32(p.contiguous().numpy()) for p in pages if (p != 0x41).any()]

    def handler_name(self):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        return get_kv_transfer_group().get_handshake_metadata().handler

    def bytes_through_the_driver(self):
        """With `tests.gpu.spec`."""
        from ..gpu.spec import SimulatedGpuSpec

        return SimulatedGpuSpec.gpu.copied_bytes

    def schedules_ahead(self):
        return self.vllm_config.scheduler_config.async_scheduling

    def negate_values(self):
        """As a trainer's own extension would: no hook of vLLM's fires."""
        for name, layer in self.model_runner.get_model().named_modules():
            if name.endswith("qkv_proj") and "vision" not in name:
                layer = getattr(layer, "base_layer", layer)
                layer.weight.data[-layer.num_kv_heads * layer.head_size :].neg_()

    def change_one_weight(self):
        name = "model.layers.0.self_attn.qkv_proj.weight"
        self.model_runner.get_model().get_parameter(name).data[-1, 7] += 1


class Answer(NamedTuple):
    tokens: list[int]
    cached: int

    @classmethod
    def of(cls, reply):
        cached = (reply["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return cls(reply["choices"][0]["token_ids"], cached)


def prompt(length, seed):
    generator = random.Random(f"{seed} {length}")
    return [generator.randrange(3, 2048) for _ in range(length)]


def last_usable(length, block_tokens):
    return (length - 1) // block_tokens * block_tokens


def transfer_config(**settings):
    return {
        "kv_connector": "KVOffloadConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"cpu_bytes_to_use": "128MiB", **settings},
    }


class Engine:
    def __init__(self, llm, lora=None, image=None, **sampling):
        self.llm = llm
        self.lora = lora
        self.image = image
        self.sampling = sampling

    def using(self, **options):
        """The same engine, for requests with this `lora`, `image` or sampling parameters."""
        return Engine(self.llm, **options)

    def generate(self, prompts, output_tokens=8, **params):
        from vllm import SamplingParams

        sampling = SamplingParams(
            temperature=0,
            max_tokens=output_tokens,
            ignore_eos=True,
            detokenize=False,
            extra_args={"kv_transfer_params": params} if params else None,
            **self.sampling,
        )
        media = {"multi_modal_data": {"image": self.image}} if self.image else {}
        inputs = [{"prompt_token_ids": tokens, **media} for tokens in prompts]
        return self.llm.generate(inputs, sampling, lora_request=self.lora, use_tqdm=False)

    def ask_all(self, prompts, output_tokens=8, **params):
        outputs = self.generate(prompts, output_tokens, **params)
        return [Answer(list(o.outputs[0].token_ids), o.num_cached_tokens) for o in outputs]

    def ask(self, tokens, output_tokens=8, **params):
        return self.ask_all([tokens], output_tokens, **params)[0]

    def cold(self, tokens, output_tokens=8):
        """The tokens of a run that neither reads nor writes the offloaded cache."""
        self.wipe_device()
        answer = self.ask(tokens, output_tokens, max_load_tokens=0, max_offload_tokens=0)
        assert answer.cached == 0
        return answer.tokens

    def wipe_device(self):
        self.llm.sleep(level=0)  # Returns once the stores have landed.
        self.llm.wake_up(["scheduling"])
        assert self.llm.reset_prefix_cache()
        self.llm.collective_rpc("overwrite_kv_cache")

    def empty_ram(self):
        self.wipe_device()
        assert self.llm.reset_prefix_cache(reset_connector=True)

    def kill(self):
        for core in self.llm.llm_engine.engine_core.resources.engine_manager.processes:
            process = psutil.Process(core.pid)
            for member in [*process.children(recursive=True), process]:
                member.kill()

    def metric(self, name, **labels):
        found = [m for m in self.llm.get_metrics() if m.name == name]
        return sum(m.value for m in found if labels.items() <= m.labels.items())

    def assert_reloads(self, length, loaded, seed="reload"):
        tokens = prompt(length, seed)
        cold = self.ask(tokens)
        assert cold.cached == 0
        self.wipe_device()
        assert self.ask(tokens) == (cold.tokens, loaded)

    def assert_one_token_requests_lose_no_store(self):
        prompts = [prompt(385, f"short {n}") for n in range(6)]
        cold = [self.ask(tokens, 1).tokens for tokens in prompts]
        self.wipe_device()
        assert [self.ask(tokens, 1) for tokens in prompts] == [(tokens, 384) for tokens in cold]


@contextmanager
def engine(model, config=None, fresh=False, **args):
    """With `config=False` it has no connector.

    A `fresh` one spawns new interpreters, so no state of Python's is as in another engine.
    """
    from vllm import LLM

    config = transfer_config() if config is None else config or None
    args = ENGINE_ARGS | args
    with pytest.MonkeyPatch.context() as patch:
        if args.get("async_scheduling"):
            patch.setenv("TORCH_CPU_PLATFORM_ASYNC", "1")
        if not fresh:
            patch.setattr("vllm.v1.engine.utils.get_mp_context", lambda: FORKS)
        llm = LLM(str(model), kv_transfer_config=config, disable_log_stats=False, **args)
    try:
        yield Engine(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()


class Server:
    def __init__(self, port, log, headers=None):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.log = log
        self.process = None
        self.headers = {"Content-Type": "application/json", **(headers or {})}

    def replica(self, rank):
        """The same server, for completions that go to one data-parallel replica."""
        return Server(self.port, self.log, {"X-data-parallel-rank": str(rank)})

    def post(self, path, body=None):
        data = json.dumps(body or {}).encode()
        request = Request(self.url + path, data, self.headers)
        with urlopen(request, timeout=120) as response:
            return json.loads(response.read() or "null")

    def complete(self, tokens, output_tokens=8, salt=None, **params):
        body = {"prompt": tokens, "max_tokens": output_tokens, "temperature": 0, "cache_salt": salt}
        body |= {"kv_transfer_params": params} if params else {}
        return self.post("/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})

    def ask(self, tokens, output_tokens=8):
        return Answer.of(self.complete(tokens, output_tokens))

    def wipe_device(self):
        self.post("/pause?mode=wait&clear_cache=false")
        self.post("/resume")
        self.post("/reset_prefix_cache")
        self.post("/collective_rpc", {"method": "overwrite_kv_cache"})

    def metrics(self):
        with urlopen(self.url + "/metrics", timeout=30) as response:
            return response.read().decode()

    def metric(self, name, label=""):
        text = self.metrics()
        return sum(map(float, re.findall(rf"^{name}{{.*{label}.*}} (\S+)$", text, re.MULTILINE)))


def flags(config, **args):
    words = ["--kv-transfer-config", json.dumps(config)]
    for name, value in (ENGINE_ARGS | args).items():
        flag = "--" + name.replace("_", "-")
        words += [] if value is None else [flag] if value is True else [flag, str(value)]
    return words


@contextmanager
def server(model, config, log, fresh=False, **args):
    """`vllm serve`. It ends by SIGKILL."""
    port = free_port()
    command = ["serve", str(model)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--enable-prompt-tokens-details"]
    command += flags(config, **args)
    env = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_LOG_STATS_INTERVAL": "1",
        "PYTHONPATH": os.pathsep.join(map(str, [_ROOT, _ROOT / "examples/cpu-platform"])),
    }
    process = FORKS.Process(target=run_vllm, args=(command, env, log, fresh))
    process.start()
    running = Server(port, log)
    running.process = process

    def is_up():
        assert process.is_alive(), log.read_text()[-6000:]
        with suppress(URLError, ConnectionError), urlopen(running.url + "/health", timeout=5):
            return True
        return False

    try:
        wait_until(is_up, 400)
        yield running
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()
