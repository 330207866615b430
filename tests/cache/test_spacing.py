import pytest

from vllm_kv_offload_plugin.cache.forecast.spacing import spaced_points
from vllm_kv_offload_plugin.cache.groups import Kind, KVGroup, KVLayout

LAYOUT = KVLayout((KVGroup(0, Kind.FULL, 512), KVGroup(1, Kind.MAMBA, 512)), 512)


@pytest.mark.parametrize(
    ("hit", "end", "spare", "points"),
    [
        (0, 100, 0, [80, 64, 52]),
        (0, 70, 0, [56, 45]),  # A state takes as much as three blocks of attention KV.
        (0, 20, 0, []),
        (0, 20, 1000, [16, 13, 11]),
        (0, 1, 1000, []),
        (60, 100, 1000, []),  # A conversation goes on.
    ],
)
def test_points_are_kept_as_far_as_they_are_cheap(hit, end, spare, points):
    assert spaced_points(LAYOUT, [1, 3], hit, end, spare) == points
