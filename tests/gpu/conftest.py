import pytest

from .devices import any_gpu


@pytest.fixture
def gpu():
    with any_gpu() as device:
        yield device
