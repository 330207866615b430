"""Which bytes make a block, in real models' layouts."""

import pytest
import torch

from vllm_kv_offload_plugin.handlers import proof
from vllm_kv_offload_plugin.handlers.host import HostHandler
from vllm_kv_offload_plugin.handlers.pages import DevicePages, places_in_block

from ..layouts.caches import open_cache, piece_counts
from ..layouts.fixture import CASES

CPU = torch.device("cpu")
BY_NAME = {case.name: case for case in CASES}


@pytest.mark.slow
@pytest.mark.parametrize("name", BY_NAME)
def test_no_block_takes_more_pieces_than_in_vllms_connector(name):
    assert all(ours <= theirs for theirs, ours, _ in piece_counts(BY_NAME[name]))


def test_proof_fails_if_the_regions_leave_out_a_pages_padding():
    _, _, pages, pool = open_cache(BY_NAME["deepseek-v4 fp8 tp1 block512"])
    pages.regions = [pages.shown_regions(group) for group in range(len(pages.regions))]
    pages.block_bytes = tuple(sum(r.shape[1] for r in group) for group in pages.regions)
    with pytest.raises(proof.ProofError, match="changed a block"):
        proof.open_proven_handler(HostHandler, pages, pool)


@pytest.mark.parametrize("name", ["deepseek-v4 tp1", "gemma-3-27b fp8 tp2 block32 BHLNC"])
def test_shown_bytes_are_found_among_a_blocks_bytes(name):
    raw, _, pages, _ = open_cache(BY_NAME[name])
    raw.random_()
    for group, regions in enumerate(pages.regions):
        block, shown = torch.cat([region[1] for region in regions]), pages.shown_regions(group)
        places = places_in_block(pages, group, shown)
        assert torch.cat([block[p.start : p.stop] for p in places]).equal(
            torch.cat([region[1] for region in shown])
        )


def test_page_whose_padding_cannot_be_found_stops_the_start():
    heads_apart = torch.empty(2, 12, 64, dtype=torch.uint8).transpose(0, 1)
    with pytest.raises(ValueError, match=r"shows 128 of the 160 bytes.*VLLM_KV_CACHE_LAYOUT"):
        DevicePages([[heads_apart]], 12, CPU, page_bytes=[[160]])
