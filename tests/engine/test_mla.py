"""Multi-head latent attention, in bfloat16."""

import pytest

from .harness import LENGTHS, engine, last_usable, prompt

BLOCK_TOKENS = 16
TOKEN_BYTES = 4 * (512 + 64) * 2  # Layers, latent and rope, bfloat16.


@pytest.fixture(
    scope="module", params=[1, pytest.param(2, marks=pytest.mark.extra)], ids="tp{}".format
)
def ranks(request):
    return request.param


@pytest.fixture(scope="module")
def llm(models, ranks):
    with engine(
        models / "mla",
        dtype="bfloat16",
        block_size=BLOCK_TOKENS,
        tensor_parallel_size=ranks,
        # With one block a step, a cold run rounds exactly as one that resumes at any block.
        max_num_batched_tokens=BLOCK_TOKENS,
        max_num_seqs=1,
    ) as running:
        yield running


@pytest.mark.parametrize("length", LENGTHS[:4])
def test_one_rank_stores_a_prompt_and_all_reload_it(llm, ranks, length):
    def copied():
        return [llm.metric(f"vllm:kv_offload_{way}_bytes") for way in ("store", "load")]

    tokens = last_usable(length, BLOCK_TOKENS)
    stored, loaded = copied()
    llm.assert_reloads(length, tokens)
    llm.wipe_device()
    computed = (length + 7) // BLOCK_TOKENS * BLOCK_TOKENS
    assert copied() == [stored + computed * TOKEN_BYTES, loaded + ranks * tokens * TOKEN_BYTES]


def test_logprobs_after_a_reload_are_equal_to_the_last_bit(llm):
    def run(loaded):
        llm.wipe_device()
        [output] = llm.using(logprobs=5).generate([prompt(300, "logprobs")])
        assert output.num_cached_tokens == loaded
        return output.outputs[0].logprobs

    cold = run(loaded=0)
    assert [len(step) for step in cold] == [5] * 8
    assert run(loaded=288) == cold


def test_biased_answer_is_the_same_after_a_reload(llm):
    tokens = prompt(300, "bias")
    biased = llm.using(logit_bias={9: 100}, stop_token_ids=[9], min_tokens=5)
    cold = biased.ask(tokens)
    assert (cold.tokens.index(9), len(cold.tokens), cold.cached) == (5, 6, 0)
    llm.wipe_device()
    assert biased.ask(tokens) == (cold.tokens, 288)
