import pytest

from vllm_kv_offload_plugin.config import ConfigError
from vllm_kv_offload_plugin.testing.tiers import TierContract, open_tier, record

from ..servers import free_port, s3_server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")) as settings:
        yield settings | {"prefix": "/some prefix/"}


class TestS3(TierContract):
    def test_known_objects_cost_no_request_to_refresh(self, tier, mocker):
        records = [record(10) for _ in range(5)]
        tier.write(records)
        heads = mocker.spy(tier._client, "head_object")
        assert tier.refresh(records) == [True] * 5
        assert heads.call_count == 0


def test_missing_bucket_stops_the_start(settings):
    with pytest.raises(ConfigError, match="bucket 'absent' does not exist"):
        open_tier(settings | {"bucket": "absent"})


def test_wrong_credentials_stop_the_start_and_are_not_shown(settings, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "other-secret")
    with pytest.raises(ConfigError, match="refuses these credentials") as raised:
        open_tier(settings)
    assert "other-secret" not in str(raised.value)


def test_server_that_is_down_is_no_wrong_setting(settings):
    with pytest.raises(Exception, match="Could not connect") as raised:
        open_tier(settings | {"endpoint": f"http://127.0.0.1:{free_port()}"})
    assert not isinstance(raised.value, ConfigError)
