"""With `canonical_layout`, engines of all TP sizes share a tier."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from .harness import engine, prompt, transfer_config

pytestmark = pytest.mark.extra


def sharing(model, folder, ranks, **args):
    tier = {"type": "fs", "root_dir": str(folder / "cache")}
    config = transfer_config(secondary_tiers=[tier], canonical_layout=True, load_or_recompute=False)
    return engine(model, config, tensor_parallel_size=ranks, **args)


def store(llm, tokens):
    answer = llm.ask(tokens)
    assert answer.cached == 0
    llm.wipe_device()
    return answer.tokens


@pytest.mark.parametrize(("kind", "sizes"), [("full", (2, 1, 4, 2, 1)), ("swa", (2, 1, 2))])
def test_each_size_hits_on_what_all_before_it_have_stored(models, tmp_path, kind, sizes):
    """The models have two KV heads, so four ranks hold each twice."""
    stored = []
    for number, ranks in enumerate(sizes):
        with sharing(models / kind, tmp_path, ranks) as llm:
            for tokens, cold in stored:
                llm.wipe_device()
                assert llm.ask(tokens) == (cold, 384)
            stored.append((tokens := prompt(385, number), store(llm, tokens)))


def test_mlas_latent_reaches_every_rank_of_every_size(models, tmp_path):
    """MLA needs bfloat16, where each size rounds its own way. So only the KV can be compared."""
    # With one block a step, a cold run rounds exactly as one that resumes at any block.
    args = {"dtype": "bfloat16", "block_size": 16, "max_num_batched_tokens": 16, "max_num_seqs": 1}
    stored = []
    for number, ranks in enumerate((2, 1, 4, 2)):
        with sharing(models / "mla", tmp_path, ranks, **args) as llm:
            for tokens, size, cold, pages in stored:
                llm.wipe_device()
                answer = llm.ask(tokens)
                assert answer.cached == 384
                assert answer.tokens == cold or size != ranks
                for own in llm.llm.collective_rpc("digest_pages"):
                    assert len(pages & set(own)) >= 4 * 384 // 16
            llm.wipe_device()
            cold = llm.ask(tokens := prompt(385, number)).tokens
            stored.append((tokens, ranks, cold, set(llm.llm.collective_rpc("digest_pages")[0])))
            llm.wipe_device()


def test_other_weights_miss_in_the_files_and_in_memory(models, tmp_path):
    tokens, other = prompt(385, "weights"), shutil.copytree(models / "full", tmp_path / "other")
    tensors = load_file(models / "full/model.safetensors")
    tensors["model.layers.2.mlp.down_proj.weight"][0, 0] += 0.001
    save_file(tensors, other / "model.safetensors", metadata={"format": "pt"})
    with sharing(models / "full", tmp_path, 2) as llm:
        store(llm, tokens)
        llm.empty_ram()
        assert llm.ask(tokens).cached == 384
        llm.empty_ram()
        llm.llm.collective_rpc("change_one_weight")
        store(llm, tokens)
    with sharing(other, tmp_path, 1) as llm:
        store(llm, tokens)
