"""A device pool so small that requests are preempted while their stores are in flight."""

import pytest

from .harness import engine, prompt


@pytest.mark.parametrize("kind", ["full", "swa", "mamba"])
def test_no_wrong_answer_under_preemption(models, kind):
    prompts = [prompt(256, n % 5) + prompt(5 + 3 * n, n) for n in range(20)]
    with engine(models / kind, kv_cache_memory_bytes=2 << 20, max_model_len=512) as llm:
        cold = [llm.cold(tokens, 70) for tokens in prompts]
        for _ in range(3):
            llm.wipe_device()
            assert [answer.tokens for answer in llm.ask_all(prompts, 70)] == cold
        assert llm.metric("vllm:num_preemptions") > 0
        assert llm.metric("vllm:external_prefix_cache_hits") >= 2 * 5 * 256
        llm.wipe_device()  # Fails if a block is still pinned.
        assert llm.ask(prompts[0], 70) == (cold[0], 256)
