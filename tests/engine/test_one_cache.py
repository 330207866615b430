"""RAM as large as the device's own cache adds to it, instead of mirroring it."""

from .harness import engine, prompt, transfer_config

SIZE = 4 << 20  # 64 blocks


def test_prompts_that_fit_only_in_both_together_all_hit(models):
    config = transfer_config(cpu_bytes_to_use=SIZE, eviction_policy="lru")
    prompts = [prompt(129, number) for number in range(22)]
    with engine(models / "full", config, kv_cache_memory_bytes=SIZE, max_model_len=256) as llm:
        for number in range(34):
            llm.ask(prompt(129, f"earlier {number}"), 2)
        cold = [llm.ask(tokens, 4) for tokens in prompts]
        assert {answer.cached for answer in cold} == {0}
        assert [llm.ask(tokens, 4) for tokens in prompts] == [(a.tokens, 128) for a in cold]
        # No wipe, since some KV is on the device alone. Others push most out before their turn.
        assert llm.metric("vllm:external_prefix_cache_hits") > len(prompts) * 128 / 2
