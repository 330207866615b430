import os
import threading
import time
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from unittest import mock

import pytest
from botocore.exceptions import ClientError
from urllib3.connection import HTTPConnection

from vllm_kv_offload_plugin.config import ConfigError
from vllm_kv_offload_plugin.testing.tiers import TierContract, open_tier, record

from ..servers import S3_ENV, free_port, s3_server
from .requests import Prompt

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

    def test_object_that_expired_is_noticed_after_the_clock_is_set_back(self, tier, settings):
        written = record(10)
        with mock.patch("vllm_kv_offload_plugin.storage.s3.time") as clock:
            clock.time.return_value = time.time() + 86_400
            tier.write([written])
        open_tier(settings).delete([written.key])
        assert tier.refresh([written]) == [False]

    def test_archived_object_is_one_bad_value(self, tier, mocker):
        records, get = [record(10) for _ in range(3)], tier._client.get_object
        tier.write(records)
        answer = {"Error": {"Code": "InvalidObjectState"}}
        archived = ClientError(answer | {"ResponseMetadata": {"HTTPStatusCode": 403}}, "GetObject")

        def get_or_refuse(**request):
            if request["Key"].endswith(records[1].key.hex()):
                raise archived
            return get(**request)

        mocker.patch.object(tier._client, "get_object", get_or_refuse)
        assert tier.read(records) == [10, 0, 10]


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


def test_miss_costs_two_requests_and_a_read_keeps_its_connection(settings, mocker):
    tier = open_tier(settings)
    Prompt(tier, ["stored"] * 40).write()
    miss = Prompt(tier, ["miss"] * 40)
    assert miss.probe() == 0  # This also learns that no older engine has used the bucket.
    requests = mocker.spy(tier, "_request")
    assert miss.probe() == 0
    assert requests.call_count == 2
    connections = mocker.spy(HTTPConnection, "connect")
    assert [Prompt(tier, ["stored"] * n).hit() for n in (40, 10, 40)] == [40, 10, 40]
    assert not connections.call_count


@pytest.mark.parametrize("status", [408, 429, 503])
def test_busy_server_is_no_wrong_setting(settings, status):
    class Busy(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(status)

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(ClientError, match=str(status)):
            open_tier(settings | {"endpoint": f"http://127.0.0.1:{server.server_port}"})
        server.shutdown()


@pytest.mark.parametrize("come_back", [True, False])
def test_credentials_that_are_briefly_away_are_asked_for_again(settings, monkeypatch, come_back):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    monkeypatch.setattr("time.sleep", lambda _: come_back and os.environ.update(S3_ENV))
    with nullcontext() if come_back else pytest.raises(ConfigError, match="AWS_ACCESS_KEY_ID"):
        assert open_tier(settings).contains([bytes(32)]) == [False]
