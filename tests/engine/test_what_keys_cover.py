"""New weights, a retrained adapter and other images, each under a name that stays the same."""

import json
import shutil

import pytest

from .harness import engine, prompt, transfer_config
from .test_features import noise

COLD = {"max_load_tokens": 0, "max_offload_tokens": 0}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from torch_cpu_platform.tiny_vision import write_vision_model

    write_vision_model(folder := tmp_path_factory.mktemp("vision"))
    return folder


def with_disk(folder):
    tier = {"type": "fs", "root_dir": str(folder)}
    return transfer_config(secondary_tiers=[tier], load_or_recompute=False)


@pytest.fixture(scope="module")
def llm(model, tmp_path_factory):
    config = with_disk(tmp_path_factory.mktemp("tier"))
    args = {"enable_lora": True, "lora_dtype": "bfloat16", "skip_tokenizer_init": False}
    with engine(model, config, **args) as running:
        yield running


def assert_misses_then_hits(asker, tokens, stale):
    """Only plain resets come before the miss."""
    asker.wipe_device()
    answer = asker.ask(tokens)
    assert answer == (asker.cold(tokens), 0)
    assert answer.tokens != stale
    for wipe in (asker.wipe_device, asker.empty_ram):
        wipe()
        assert asker.ask(tokens) == (answer.tokens, 384)
    return answer.tokens


def assert_follows_weights(llm):
    tokens = prompt(400, "weights")
    old = assert_misses_then_hits(llm, tokens, stale=None)
    llm.llm.collective_rpc("negate_values")
    assert_misses_then_hits(llm, tokens, stale=old)
    llm.wipe_device()
    llm.llm.collective_rpc("negate_values")  # After the reset, this time.
    assert llm.ask(tokens) == (old, 384)


def test_weights_written_in_place_get_keys_of_their_own(llm):
    assert_follows_weights(llm)


@pytest.mark.extra
@pytest.mark.parametrize(
    "args",
    [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2, "enable_prefix_caching": False}],
    ids=str,
)
def test_weights_of_several_ranks_get_keys_of_their_own(models, tmp_path, args):
    with engine(models / "full", with_disk(tmp_path), **args) as llm:
        assert_follows_weights(llm)


def test_adapter_is_known_by_what_the_engine_has_loaded(llm, tmp_path):
    from torch_cpu_platform.tiny_vision import write_lora
    from vllm.lora.request import LoRARequest

    def retrain(seed):
        shutil.rmtree(folder, ignore_errors=True)
        write_lora(folder, seed)

    folder, tokens, loras = tmp_path / "adapter", prompt(400, "adapter"), llm.llm.llm_engine
    asker = llm.using(lora=LoRARequest("adapter", 1, str(folder)))
    retrain(1)
    first = assert_misses_then_hits(asker, tokens, stale=None)
    retrain(2)
    asker.wipe_device()
    assert asker.ask(tokens) == (first, 384), "the engine still holds the first"
    assert loras.remove_lora(1)
    second = assert_misses_then_hits(asker, tokens, stale=first)
    retrain(3)
    assert loras.add_lora(LoRARequest("adapter", 1, str(folder), load_inplace=True))
    assert_misses_then_hits(asker, tokens, stale=second)
    write_lora(tmp_path / "copy", 1)
    llm.empty_ram()
    copy = llm.using(lora=LoRARequest("copy", 2, str(tmp_path / "copy")))
    assert copy.ask(tokens) == (first, 384)


def look(llm, seed, uuid=None, **params):
    """The image takes tokens 220 to 283 of 290. Returns the answer, and the tokens loaded."""
    from torch_cpu_platform.tiny_vision import IMAGE_TOKEN
    from vllm import SamplingParams

    request = {
        "prompt_token_ids": [*prompt(220, "before"), IMAGE_TOKEN, *prompt(6, "after")],
        "multi_modal_data": {"image": noise(seed)},
        "multi_modal_uuids": {"image": [uuid]},
    }
    extra = {"kv_transfer_params": params}
    sampling = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, extra_args=extra)
    llm.wipe_device()
    (output,) = llm.llm.generate(request, sampling, use_tqdm=False)
    return list(output.outputs[0].token_ids), output.num_cached_tokens


@pytest.mark.extra
def test_images_are_known_by_content_over_restarts(model, tmp_path):
    """With both caches off, vLLM numbers the images that a client has not named."""

    def start(folder):
        args = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
        return engine(folder, with_disk(tmp_path / "tier"), skip_tokenizer_init=False, **args)

    (tmp_path / "tier").mkdir()
    with start(model) as llm:
        first, named = look(llm, 1)[0], look(llm, 2, "upload-1")[0]
        llm.wipe_device()
    moved = shutil.copytree(model, tmp_path / "moved")
    with start(moved) as llm:
        others = [look(llm, 3), look(llm, 4, "upload-1")]
        assert others == [(look(llm, seed, **COLD)[0], 192) for seed in (3, 4)]
        assert [look(llm, 1), look(llm, 2)] == [(first, 288), (named, 288)]
    settings = json.loads((moved / "processor_config.json").read_text())
    settings["image_processor"]["image_mean"] = [0.1, 0.9, 0.1]
    (moved / "processor_config.json").write_text(json.dumps(settings))
    with start(moved) as llm:
        assert look(llm, 1) == (look(llm, 1, **COLD)[0], 192)


def test_image_that_earlier_weights_encoded_is_not_offloaded(llm):
    def loaded():
        return [look(llm, 1)[1] for _ in range(2)]

    assert loaded() == [0, 288]
    llm.llm.collective_rpc("negate_values")
    assert loaded() == [0, 192]
    llm.llm.llm_engine.reset_encoder_cache()
    assert loaded() == [192, 288]
