"""No field of vLLM's configs may shape KV unnoticed."""

import copy
import dataclasses
from types import SimpleNamespace

import pytest
import vllm.config

from vllm_kv_offload_plugin.vllm import description
from vllm_kv_offload_plugin.worker.identity import as_text

from ..simulation import vllm_setup
from ..simulation.scenario import Group, Scenario
from . import config_fields as fields

LISTS = (
    fields.DESCRIBED,
    fields.COVERED_BY_THEIR_EFFECT,
    fields.CHOOSE_A_KERNEL,
    fields.CANNOT_SHAPE_KV,
)
each_config = pytest.mark.parametrize("kind", fields.DESCRIBED)


def fields_of(kind):
    return {field.name for field in dataclasses.fields(getattr(vllm.config, kind))}


@pytest.fixture
def config(tmp_path):
    config = vllm_setup.vllm_config(Scenario([Group("full", 8)]), {})
    model = config.model_config = copy.deepcopy(config.model_config)
    model.model, model.multimodal_config = str(tmp_path), vllm.config.MultiModalConfig()
    model.hf_config.rope_parameters["rope_type"] = "dynamic"
    vars(config).update(
        attention_config=copy.copy(config.attention_config),
        lora_config=vllm.config.LoRAConfig(),
        speculative_config=SimpleNamespace(method="eagle", draft_model_config=copy.deepcopy(model)),
    )
    return config


def describe(config):
    of_all = description.of_all_kv(config, any_tp=True)
    return as_text([of_all, description.of_adapters(config), description.of_media(config)])


@each_config
def test_every_field_is_on_one_list(kind):
    listed = [name for table in LISTS for name in table.get(kind, "").split()]
    assert len(listed) == len(set(listed))
    assert fields_of(kind) - set(listed) == set(), "Can they shape KV? See config_fields.py."


@each_config
def test_each_described_field_changes_the_description(config, kind):
    owner = config.model_config if kind == "MultiModalConfig" else config
    part = getattr(owner, kind.lower().replace("config", "_config"))
    others = {"hf_config": SimpleNamespace(to_dict=dict), "draft_model_config": None}
    before = describe(config)
    for name in fields_of(kind) & set(fields.DESCRIBED[kind].split()):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(part), name, others.get(name, "other"))
            assert describe(config) != before, name


def test_processors_files_shape_media_and_no_text(config, tmp_path):
    def keys(mean):
        (tmp_path / "preprocessor_config.json").write_text(f'{{"image_mean": {mean}}}')
        return description.of_media(config), description.of_all_kv(config)

    (media, text), (other_media, same_text) = keys(0.5), keys(0.4)
    assert media != other_media
    assert text == same_text
