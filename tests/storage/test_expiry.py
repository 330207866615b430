"""A tier's `ttl_s`, on each real one."""

import time
from contextlib import ExitStack

import pytest

from vllm_kv_offload_plugin import ConfigError, Record
from vllm_kv_offload_plugin.storage import create_tiers
from vllm_kv_offload_plugin.storage.runner import TierRunner
from vllm_kv_offload_plugin.testing.tiers import buffers, open_tier

from ..servers import s3_server, valkey_server, wait_until
from .requests import Prompt

pytestmark = pytest.mark.slow
TTL_S = 6


@pytest.fixture(params=["fs", "valkey", "s3"])
def settings(request, tmp_path):
    with ExitStack() as stack:
        if request.param == "s3":
            yield stack.enter_context(s3_server(tmp_path))
        elif request.param == "valkey":
            port, _ = stack.enter_context(valkey_server(tmp_path))
            yield {"type": "valkey", "url": f"valkey://127.0.0.1:{port}"}
        else:
            yield {"type": "fs", "root_dir": str(tmp_path)}


def test_unused_record_misses_and_an_idle_engine_deletes_it(settings):
    tier = open_tier(settings | {"ttl_s": TTL_S})
    used, unused = (Prompt(tier, [name] * 20, label="model") for name in ("used", "unused"))
    unused.write()
    Prompt(open_tier(settings), ["from before the setting"] * 20, label="model").write()
    foreign = [Record(b"\7" * 32, buffers(100))] * tier.lists_foreign_values
    tier.write(foreign)
    until = time.monotonic() + TTL_S + 1
    while time.monotonic() < until:
        used.write()
        time.sleep(0.5)
    assert (used.hit(), unused.hit()) == (20, 0)
    assert unused.write() and unused.hit() == 20
    runner = TierRunner(create_tiers([settings | {"ttl_s": 1}])[0], "1:tier", time.monotonic)
    runner.open()
    wait_until(lambda: [each.key for each in tier.scan()] == [each.key for each in foreign])
    runner.close(0)


def test_tier_that_cannot_expire_refuses_the_setting():
    with pytest.raises(ConfigError, match="ttl_s"):
        create_tiers([{"type": "mooncake", "master": "127.0.0.1:9", "ttl_s": 5}])
