"""The connector, on the tensors that vLLM's own start-up gives real models on a GPU."""

import json

import pytest

from .cases import RELEASE
from .test_fixture import python

pytestmark = [pytest.mark.slow, pytest.mark.skipif(RELEASE == "0.34", reason="it refuses some")]


@pytest.fixture(scope="module")
def found():
    return json.loads(python("-m", "tests.layouts.with_connector").splitlines()[-1])


def test_blocks_are_outermost_only_where_that_is_free_and_sure_to_start(found):
    assert found["layouts"] == {
        "plain": "BLHNC",
        "chosen": "LBNHC",
        "tiers": "LBNHC",
        "multi": "LBHNC",
        "split": "LBNHC",
        "hybrid": "LBNHC",
    }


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
