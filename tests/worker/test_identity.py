"""All that shapes stored bytes must change their keys, and nothing else may."""

import copy

import pytest
import torch
from safetensors.torch import save_file

from vllm_kv_offload_plugin.config import Settings
from vllm_kv_offload_plugin.vllm import compat, internals
from vllm_kv_offload_plugin.vllm.groups import describe_model
from vllm_kv_offload_plugin.vllm.identity import describe
from vllm_kv_offload_plugin.vllm.tensors import find_pages, stored_regions
from vllm_kv_offload_plugin.worker import checkpoints, weights
from vllm_kv_offload_plugin.worker.identity import Identity

from ..simulation import vllm_setup
from ..simulation.model import Device
from ..simulation.scenario import Group, Scenario

PINNED = {
    "0.34": {"model": "47e2f5ab7afe2db7", "shard": "29bbce36de332c02"},
    "0.35": {"model": "613dff1062682458", "shard": "29bbce36de332c02"},
    "0.36": {"model": "8bc8e319384086d8", "shard": "29bbce36de332c02"},
}


class Runner:
    def __init__(self):
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(torch.nn.Linear(8, 8))
        self.model.register_buffer("_k_scale", torch.ones(()))
        self.draft = None

    def get_model(self):
        return self.model

    def get_draft_model(self):
        return self.draft

    def identity(self, change=None, rank=0, block=8, **options):
        scenario = Scenario([Group("full", block, layers=(2,))], **options)
        config = vllm_setup.vllm_config(scenario, {})
        config.model_config = copy.deepcopy(config.model_config)
        config.compilation_config = copy.copy(config.compilation_config)
        config.model_config.model = "/absent"
        kv_config, _ = vllm_setup.kv_cache_config(scenario, config, 0)
        if change:
            change(config, kv_config, self)
        model = describe_model(config, kv_config, Settings(cpu_bytes_to_use=1))
        pages = find_pages(model, kv_config, Device(scenario, 0, 0).kv_caches)
        stored = stored_regions(config, model, kv_config, pages)
        return Identity(describe(config, kv_config, model, pages, stored), rank)


def set_backend(config, kv_config, runner):
    layer = type("Layer", (), {"get_attn_backend": lambda: dict})
    config.compilation_config.static_forward_context = {"group0.stage0.layer0": layer}


CHANGES = {
    "one weight": lambda c, kv, r: r.model[0].weight.data[3, 3].add_(1e-6),
    "a KV scale": lambda c, kv, r: r.model._k_scale.mul_(2),
    "a draft model": lambda c, kv, r: setattr(r, "draft", torch.nn.Linear(2, 2)),
    "KV dtype": lambda c, kv, r: setattr(c.cache_config, "cache_dtype", "fp8"),
    "dtype": lambda c, kv, r: setattr(c.model_config, "dtype", torch.float64),
    "quantization": lambda c, kv, r: setattr(c.model_config, "quantization", "fp8"),
    "RoPE": lambda c, kv, r: c.model_config.hf_config.rope_parameters.update(rope_theta=5.0),
    "layout": lambda c, kv, r: setattr(kv, "kv_cache_layout", "BLHNC"),
    "backend": set_backend,
}


@pytest.mark.parametrize("change", CHANGES)
def test_change_gives_other_keys(change):
    assert Runner().identity(CHANGES[change])() not in (Runner().identity()(), None)


@pytest.mark.parametrize(
    "options", [{"rank": 1}, {"tp": 2}, {"block": 4}, {"blocks_outermost": True}], ids=str
)
def test_other_shape_gives_other_keys(options):
    assert Runner().identity(**options)() not in (Runner().identity()(), None)


@pytest.mark.parametrize("part", ["model", "shard"])
def test_text_keeps_the_keys_that_earlier_releases_gave_it(mocker, part):
    """The values are from the code of commit a4cd25a."""

    def fix(config, kv_config, runner):
        config.model_config.hf_config.to_dict = lambda: {"hidden_size": 64, "_name_or_path": "a"}
        config.model_config.dtype = torch.bfloat16
        for parameter in runner.model.parameters():
            parameter.data.fill_(0.5)

    mocker.patch("vllm_kv_offload_plugin.vllm.identity._describe_cpu", return_value=["cpu"])
    assert getattr(Runner().identity(fix)(), part).hex()[:16] == PINNED[compat.RELEASE][part]


def test_sample_sees_a_step_of_training_and_not_the_moving_of_experts():
    runner = Runner()
    runner.model.mlp = torch.nn.ModuleDict({"experts": torch.nn.Linear(2, 2)})
    identity = runner.identity()
    before = identity.sample()
    runner.model.mlp.experts.weight.data.neg_()
    assert identity.sample() == before
    runner.model[0].weight.data.neg_()
    assert identity.sample() != before


def test_path_and_size_of_the_cache_do_not_matter():
    def move(config, kv_config, runner):
        config.model_config.model = config.model_config.hf_config._name_or_path = "/elsewhere"

    assert Runner().identity(move, device_blocks=77)() == Runner().identity()()


def test_repacked_weights_are_known_by_their_checkpoint_until_a_reset(tmp_path, logged):
    def repack(config, kv_config, runner):
        runner.model[0].weight.data = torch.empty(0)
        config.model_config.model = str(tmp_path)

    assert Runner().identity(repack)() is None
    tensor, namespaces = torch.zeros(5000), []
    for value in (0, 1):
        tensor[0] = value
        save_file({"weight": tensor}, tmp_path / "model.safetensors")
        identity = Runner().identity(repack)
        namespaces.append(identity())
    assert None not in namespaces and namespaces[0] != namespaces[1]
    assert identity() is None
    assert "No KV tier is used" in logged[-1]


def test_runner_that_cannot_be_found_rules_tiers_out(mocker):
    mocker.patch.object(internals, "find_model_runner", return_value=None)
    assert Runner().identity()() is None


def test_checkpoint_sample_does_not_depend_on_sharding(tmp_path):
    tensors = {"a": torch.arange(5000.0), "b": torch.ones(3)}
    layouts = {"one": [tensors], "two": [{"b": tensors["b"]}, {"a": tensors["a"]}]}
    layouts["changed"] = [tensors | {"a": tensors["a"] + 1}]
    digests = []
    for name, files in layouts.items():
        (tmp_path / name).mkdir()
        for number, content in enumerate(files):
            save_file(content, tmp_path / name / f"{number}.safetensors")
        digests.append(checkpoints.digest_checkpoint(tmp_path / name, whole=False))
    assert digests[0] == digests[1] != digests[2]


def test_accelerator_hash_sees_flipped_bits_signs_and_order(mocker):
    mocker.patch.object(weights, "_SLICE_BYTES", 64)
    multipliers = weights.random_multipliers(64)
    data = torch.randint(256, (202,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    variants = [data, data ^ 0x80, data.roll(4), torch.cat([data[64:128], data[:64], data[128:]])]
    for position in range(len(data)):
        variants.append(data.clone())
        variants[-1][position] ^= 0x80
    assert len({weights.weighted_sums(v, multipliers) for v in variants}) == len(variants)
    shifted = torch.cat([data[:1], data])[1:]
    assert weights.weighted_sums(shifted, multipliers) == weights.weighted_sums(data, multipliers)
