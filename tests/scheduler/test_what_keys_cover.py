"""KV is served only to the weights, the adapter and the media that computed it.

The simulator's model fails any request that reads the KV of other weights or another adapter.
"""

from types import SimpleNamespace

import pytest
from vllm.config import WeightTransferConfig
from vllm.lora.request import LoRARequest
from vllm.v1.core.encoder_cache_manager import EncoderCacheManager

from vllm_kv_offload_plugin.scheduler.naming.content_hashes import ContentHashes, NamedMedia

from ..simulation import vllm_setup
from ..simulation.scenario import TRANSFER_TIMEOUT_S
from ..simulation.scripts import ask, image

with_and_without_tiers = pytest.mark.parametrize("tiers", [[], [{}]], ids=["RAM", "tier"])


def run(world, script, **params):
    """With no reset before it."""
    request = world.submit(f"run {len(world.requests)}", script, **params)
    world.drain()
    return world.hits[request]


def from_tier(world, script, **params):
    assert world.reset(connector=True, new_weights=False)
    return world.serve(script, **params)


@with_and_without_tiers
@pytest.mark.parametrize("ranks", [{}, {"tp": 2}, {"pp": 2}], ids=str)
def test_plain_reset_keeps_the_cache_unless_the_weights_are_new(start, tiers, ranks):
    world = start("full", tiers=tiers, **ranks)
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 48]
    world.weights += 1
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 48]
    if tiers:
        assert from_tier(world, ask(50)) == 48
        world.weights -= 1  # As on an engine that was never updated.
        assert world.serve(ask(50)) == 48


@with_and_without_tiers
def test_update_may_follow_the_reset_and_a_request_that_never_ran(start, tiers):
    world = start("full", tiers=tiers)
    world.serve(ask(50))
    assert world.reset()
    world.submit("aborted", ask(50))
    world.step()
    world.abort("aborted")
    world.drain()
    world.weights += 1
    assert run(world, ask(50)) == 0


def test_update_before_the_first_request_needs_no_reset(start):
    world = start("full", tiers=[{}])
    world.weights += 2
    run(world, ask(50))
    world.weights -= 2
    assert world.serve(ask(50)) == 0


@with_and_without_tiers
def test_update_needs_no_reset_without_prefix_caching(start, tiers):
    world = start("full", tiers=tiers, prefix_caching=False)
    assert [run(world, ask(50)) for _ in range(2)] == [0, 48]
    assert world.reached["weights read"] == 0
    world.weights += 2
    assert [run(world, ask(50)) for _ in range(2)] == [0, 48]


@with_and_without_tiers
def test_update_that_is_never_announced_stores_nothing_under_the_old_keys(start, tiers):
    world = start("full", tiers=tiers)
    world.serve(ask(50))
    world.timeline.pass_time(1)
    world.weights += 2
    run(world, ask(50, 1))
    assert run(world, ask(50)) == 0
    world.weights -= 2
    assert world.serve(ask(50, 1)) == 0


def test_tiers_work_with_a_weight_transfer_config(start, mocker):
    mocker.patch.object(vllm_setup._base_config(), "weight_transfer_config", WeightTransferConfig())
    world = start("full", tiers=[{}])
    for _ in range(2):
        assert [world.serve(ask(50)), from_tier(world, ask(50))] == [0, 48]
        world.weights += 1


@pytest.mark.parametrize(("fixed", "reads"), [(False, 1), (True, 0)])
def test_weights_are_read_once_after_a_reset(start, fixed, reads):
    world = start("full", tiers=[{}], settings={"weights_are_fixed": fixed})
    run(world, ask(50))
    assert [world.serve(ask(50)), run(world, ask(50, 1))] == [48, 0]
    assert world.reached["weights read"] == reads


def test_check_that_takes_too_long_counts_as_a_change(start):
    world = start("full", async_scheduling=True)
    world.serve(ask(50))
    assert world.reset()
    request = world.submit("waiting", ask(50))
    world.step()
    world.timeline.pass_time(TRANSFER_TIMEOUT_S)
    world.drain()
    assert (world.hits[request], request.num_output_tokens) == (0, 2)


@with_and_without_tiers
@pytest.mark.parametrize("in_place", [False, True])
def test_retrained_adapter_misses_and_the_rest_is_kept(start, tiers, in_place):
    world = start("full", tiers=tiers)
    scripts = [ask(50, identity=identity) for identity in (0, 2, 3)]
    assert [world.serve(script) for script in scripts] == [0, 0, 0]
    world.adapters.retrain(2, in_place)
    assert [world.serve(script) for script in scripts[1:] + scripts] == [0, 48, 48, 48, 48]


def test_adapter_hits_under_another_name_and_path(start, mocker):
    world = start("full", tiers=[{}])
    world.serve(ask(50, identity=2))
    mocker.patch("tests.simulation.world.LoRARequest", return_value=LoRARequest("b", 2, "/b"))
    assert from_tier(world, ask(50, identity=2)) == 48


def test_adapter_that_changes_with_no_reset_stores_nothing_under_its_old_name(start):
    world = start("full", tiers=[{}])
    world.serve(ask(50, identity=2))
    world.adapters.retrain(2, in_place=True)
    for seed in (1, 2):
        run(world, ask(50, seed, identity=2))
    world.adapters.files["/2"] -= 2
    world.adapters.retrain(2)
    assert [from_tier(world, ask(50, seed, identity=2)) for seed in range(3)] == [48, 0, 0]


def test_adapter_that_cannot_be_read_is_not_offloaded(start):
    world = start("full", tiers=[{}])
    world.adapters.files["/2"] = None
    request = world.submit("unknown", ask(50, identity=2))
    world.drain()
    assert (request.num_output_tokens, world.total("store_bytes"), world.stores) == (2, 0, [{}])


@pytest.fixture
def vision(start):
    world = start("full", tiers=[{}])
    world.scheduler.max_num_encoder_input_tokens = 1000
    world.scheduler.encoder_cache_manager = EncoderCacheManager(1000)
    return world


def test_image_is_known_by_its_pixels_and_place(vision):
    images = [image("a", 1), image("b", 2), image("c", 1), image("d", 1, at=19)]
    assert [from_tier(vision, ask(50), images=[each]) for each in images] == [0, 16, 48, 16]


def test_id_that_has_stood_for_two_images_is_offloaded_no_more(vision):
    assert vision.serve(ask(50), images=[image("upload", 1)]) == 0
    # vLLM's own caches would give this the first image's KV.
    assert [vision.serve(ask(50), images=[image("upload", 2)]) for _ in range(2)] == [16, 16]
    assert vision.serve(ask(50), images=[image("other", 2)]) == 16


def test_only_the_text_before_an_unknown_image_leaves_the_device(vision):
    images = [image("known", 1, at=3), image("unknown", None), image("after", 2, at=30)]
    assert [vision.serve(ask(50), images=images) for _ in range(2)] == [0, 16]
    assert from_tier(vision, ask(50), images=images) == 16


def test_image_in_a_sessions_later_input_is_not_known_by_its_id(vision):
    script = ask(50)
    request = vision.submit("session", script, new_input=script.tokens[:50])
    tracked = vision.halves[0]._requests["session"]
    request.mm_features.append(image("upload", 1))
    keys = list(tracked.current_keys())
    assert keys[:2] == request.block_hashes[:2]
    assert not set(keys[2:]) & set(request.block_hashes)
    assert tracked.max_offload_tokens == 18
    vision.abort("session")


def test_keys_of_adapters_and_media_stay_as_they_are_stored():
    request = SimpleNamespace(
        block_hashes=[bytes(16)] * 3,
        all_token_ids=list(range(13)),
        cache_salt="salt",
        resumable=False,
        prompt_embeds=None,
    )
    hashes = ContentHashes(b"adapter", [NamedMedia(b"image", 6, 9)], 4, 1).of(request)
    assert hashes[-1].hex() == "6ac620cb0fcd30386cadff8d242e0044"
