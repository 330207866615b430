import signal

from torch_cpu_platform.tiny_models import write_models

from ..engine.harness import engine, prompt
from ..recipes import recipe
from .servers import mooncake_store


def test_second_engine_hits_and_outlives_the_master(tmp_path):
    write_models(tmp_path)
    prompts = [prompt(length, "mooncake") for length in (700, 1025, 385)]
    with mooncake_store(tmp_path) as (store, master):
        address = {name: store[name] for name in ("master", "local_hostname")}
        config = recipe("Many hosts", cpu_bytes_to_use="64MiB", **address)
        # On a tiny model, computing would rightly win over a slow server.
        config["kv_connector_extra_config"]["load_or_recompute"] = False
        with engine(tmp_path / "full", config) as first:
            cold = [first.ask(tokens).tokens for tokens in prompts]
            first.wipe_device()
            first.kill()
        with engine(tmp_path / "full", config) as second:
            second.wipe_device()
            assert second.ask_all(prompts[:2]) == [(cold[0], 672), (cold[1], 1024)]
            master.send_signal(signal.SIGSTOP)
            assert second.ask(prompts[2]) == (cold[2], 0)
            master.send_signal(signal.SIGKILL)
            assert second.ask(prompt(385, "new")).cached == 0
