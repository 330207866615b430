import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from vllm_kv_offload_plugin.storage import create_tiers
from vllm_kv_offload_plugin.testing import TierContract
from vllm_kv_offload_plugin.testing.tiers import open_tier, read_back, record

from ..servers import free_port, wait_until
from ..storage.requests import Prompt
from .servers import mooncake_store, raise_loopback


class TestContract(TierContract):
    @pytest.fixture(scope="class")
    @classmethod
    def settings(cls, tmp_path_factory):
        with mooncake_store(tmp_path_factory.mktemp("store")) as (settings, _):
            yield settings

    def test_error_for_one_key_is_one_miss(self, tier, mocker):
        records, get = [record(100) for _ in range(3)], tier._store.batch_get_into
        tier.write(records)

        def second_lease_expires(*arguments):
            first, _, third = get(*arguments)
            return [first, -707, third]

        mocker.patch.object(tier, "_store", mocker.Mock(batch_get_into=second_lease_expires))
        assert tier.read(records) == [100, None, 100]
        mocker.stopall()

    def test_hit_ends_at_any_chunk(self, tier):
        Prompt(tier, range(300), 64 << 10).write()
        for shared in (1, 255, 256, 299):
            assert Prompt(tier, [*range(shared), "other"], 64 << 10).hit() == shared


def test_lease_that_runs_out_during_a_read_is_a_miss(tmp_path):
    with mooncake_store(tmp_path, options=["--default_kv_lease_ttl=1"]) as (settings, _):
        tier, written = open_tier(settings), record(64 << 20)
        assert tier.write([written]) == 1
        assert tier.read([written]) == [None]
        assert tier.contains([written.key]) == [True]
        tier.close()


def test_full_store_loses_writes_until_it_has_evicted(tmp_path):
    with mooncake_store(tmp_path, size="64MB") as (settings, _):
        tier, written = open_tier(settings), [record(8 << 20) for _ in range(12)]
        assert 0 < tier.write(written) < 12
        wait_until(lambda: tier.write(written[-1:]))
        assert read_back(tier, written[-1].key, 8 << 20) == written[-1].to_bytes()
        tier.close()


def test_master_that_is_down_at_first_is_used_later_and_never_holds_the_gil(tmp_path):
    raise_loopback()
    port, ticks = free_port(), []
    settings = {"type": "mooncake", "master": f"127.0.0.1:{port}", "local_hostname": "127.0.0.1"}
    (tier,) = create_tiers([settings])
    with ThreadPoolExecutor(1) as threads:
        opening = threads.submit(tier.open)
        while not opening.done():
            ticks.append(time.sleep(0.01))
    assert isinstance(opening.exception(), ConnectionError)
    assert len(ticks) > 20
    with mooncake_store(tmp_path, port):
        tier.open()
        assert tier.write([record(100)]) == 1
        tier.close()


def test_master_that_dies_is_an_error_and_its_successor_is_used(tmp_path):
    def works():
        try:
            return tier.write([written]) == 1
        except OSError:
            return False

    raise_loopback()
    port, written = free_port(), record(100)
    with mooncake_store(tmp_path, port) as (settings, master):
        tier = open_tier(settings)
        assert works()
        master.send_signal(signal.SIGKILL)
        master.wait()
        with pytest.raises(OSError, match="failed with the codes"):
            tier.contains([written.key])
    with mooncake_store(tmp_path, port):
        wait_until(works, 60)
        assert read_back(tier, written.key, 100) == written.to_bytes()
        tier.close()
