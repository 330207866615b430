"""A device pool so small that requests are preempted while their stores are in flight."""

import pytest

from ..gpu import spec
from .harness import engine, prompt, transfer_config

# The tuned path, on a simulated GPU. A store of a few blocks then takes several steps.
ON_GPU = transfer_config(**spec.SETTINGS, spec_options={"longest_delay_s": 0.02})


@pytest.mark.parametrize(
    ("kind", "handler"), [("full", "CudaHandler"), ("swa", "HostHandler"), ("mamba", "CudaHandler")]
)
def test_no_wrong_answer_under_preemption(models, kind, handler):
    prompts = [prompt(256, n % 5) + prompt(5 + 3 * n, n) for n in range(20)]
    config = ON_GPU if handler == "CudaHandler" else None
    with engine(models / kind, config, kv_cache_memory_bytes=2 << 20, max_model_len=512) as llm:
        assert llm.llm.collective_rpc("handler_name") == [handler]
        before = llm.llm.collective_rpc("bytes_through_the_driver")[0] if config else 0
        cold = [llm.cold(tokens, 70) for tokens in prompts]
        for _ in range(3):
            llm.wipe_device()
            assert [answer.tokens for answer in llm.ask_all(prompts, 70)] == cold
        assert llm.metric("vllm:num_preemptions") > 0
        assert llm.metric("vllm:external_prefix_cache_hits") >= 2 * 5 * 256
        llm.wipe_device()  # Fails if a block is still pinned.
        assert llm.ask(prompts[0], 70) == (cold[0], 256)
        if config:  # Every byte went through the driver, so no other handler had a part in it.
            llm.wipe_device()
            stored, loaded = (llm.metric(f"vllm:kv_offload_{w}_bytes") for w in ("store", "load"))
            assert stored and loaded
            assert llm.llm.collective_rpc("bytes_through_the_driver") == [before + stored + loaded]
