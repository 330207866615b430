"""Async scheduling with transfer polling, as on a GPU, while requests are preempted."""

import pytest

from .harness import engine, prompt

pytestmark = pytest.mark.extra
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 1}


@pytest.mark.parametrize(("kind", "drafts"), [("mamba", None), ("swa", DRAFTS)])
def test_no_wrong_answer_under_preemption(models, kind, drafts):
    prompts = [prompt(256, n % 5) + prompt(5 + 3 * n, n) for n in range(20)]
    small = {"kv_cache_memory_bytes": 2 << 20, "max_model_len": 512}
    with engine(models / kind, async_scheduling=True, speculative_config=drafts, **small) as llm:
        assert llm.llm.collective_rpc("schedules_ahead") == [True]
        # Out of so few tokens, some drafts are right.
        llm = llm.using(allowed_token_ids=list(range(5, 13)))
        cold = [llm.cold(tokens, 70) for tokens in prompts]
        for _ in range(3):
            llm.wipe_device()
            assert [answer.tokens for answer in llm.ask_all(prompts, 70)] == cold
        assert llm.metric("vllm:num_preemptions") > 0
        assert (llm.metric("vllm:spec_decode_num_accepted_tokens") > 0) == bool(drafts)
        llm.wipe_device()  # Fails if a block is still pinned.
        assert llm.ask(prompts[0], 70) == (cold[0], 256)
