"""Imports nothing but pytest, so that the GPU tests run where only torch and Triton are."""

import logging
import os
from importlib.util import find_spec

import pytest

os.environ["VLLM_NO_USAGE_STATS"] = "1"
os.environ["TORCH_CPU_PLATFORM"] = "1"
os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
os.environ["VLLM_HOST_IP"] = "127.0.0.1"
os.environ.setdefault("OMP_NUM_THREADS", "1")

if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--extra", action="store_true", help="run the tests marked extra too")


@pytest.fixture
def logged():
    """The plugin's log messages. vLLM stops them from reaching `caplog`."""
    messages = []
    handler = logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    logger = logging.getLogger("vllm.kv_offload_plugin")
    level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield messages
    logger.removeHandler(handler)
    logger.setLevel(level)
