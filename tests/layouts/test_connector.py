"""The connector, on the tensors that vLLM's own start-up gives real models on a GPU."""

import json

import pytest

from .cases import RELEASE
from .test_fixture import python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(RELEASE == "0.34", reason="it refuses some")]


@pytest.fixture(scope="module")
def found():
    return json.loads(python("-m", "tests.layouts.with_connector").splitlines()[-1])


@pytest.mark.parametrize("name", ["llama", "gemma", "deepseek"])
def test_vllm_starts_in_the_layout_that_it_has_without_the_connector(found, name):
    without, with_ours = found["layouts"][name]
    assert with_ours == without


@pytest.mark.parametrize("name", ["full", "blocks outermost", "mamba", "index", "split"])
def test_extensible_cache_is_copied_and_shares_its_records_with_the_plain_one(found, name):
    plain, extensible = found["records"][name]
    assert extensible["handler"] == "CudaHandler"
    assert plain == extensible


@pytest.mark.parametrize("name", ["mamba", "unsplit", "split"])
def test_whole_pages_are_copied(found, name):
    sizes = found["sizes"][name]
    assert sizes["copied"] == sizes["pages"] != list(map(sum, sizes["shown"]))


@pytest.mark.parametrize("name", ["mamba", "unsplit"])
def test_records_hold_what_they_did_in_the_first_release(found, name):
    assert found["sizes"][name]["stored"] == found["sizes"][name]["shown"]


def test_records_of_split_pages_hold_their_padding_too(found):
    sizes = found["sizes"]["split"]
    is_whole = [
        stored == [page] for stored, page in zip(sizes["stored"], sizes["pages"], strict=True)
    ]
    assert is_whole == [False, False, True, False, False]
