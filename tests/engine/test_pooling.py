"""Causal models that return one vector for a text."""

import pytest

from .harness import engine, prompt

pytestmark = pytest.mark.extra


@pytest.fixture
def embedder(models, tmp_path):
    from torch_cpu_platform.tiny_models import word_tokenizer
    from vllm.config import PoolerConfig

    word_tokenizer().save_pretrained(tmp_path)
    return lambda pooling: engine(
        models / "full",
        runner="pooling",
        convert="embed",
        pooler_config=PoolerConfig(seq_pooling_type=pooling),
        tokenizer=str(tmp_path),
        skip_tokenizer_init=False,
    )


def embed(llm, tokens):
    [output] = llm.llm.embed([{"prompt_token_ids": tokens}], use_tqdm=False)
    return output.outputs.embedding, output.num_cached_tokens


def test_last_token_pooling_reloads(embedder):
    with embedder("LAST") as llm:
        for length, loaded in ((384, 352), (385, 384), (1025, 1024)):
            tokens = prompt(length, "last")
            cold, cached = embed(llm, tokens)
            assert cached == 0
            llm.wipe_device()
            assert embed(llm, tokens) == (pytest.approx(cold, abs=1e-4), loaded)


def test_mean_pooling_loads_nothing_and_gives_the_same_vector(embedder):
    """The mean needs every token's hidden state, which no KV cache holds."""
    tokens = prompt(1025, "mean")
    with embedder("MEAN") as llm:
        cold, _ = embed(llm, tokens)
        llm.wipe_device()
        assert embed(llm, tokens) == (pytest.approx(cold, abs=1e-6), 0)
