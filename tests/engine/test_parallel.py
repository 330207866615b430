import pytest

from .harness import LENGTHS, engine, last_usable


@pytest.mark.parametrize(
    ("kind", "parallelism", "block_tokens"),
    [
        pytest.param("swa", "tensor_parallel_size", 32, marks=pytest.mark.extra),
        ("mamba", "pipeline_parallel_size", 64),
    ],
)
def test_hybrid_reloads_on_two_ranks(models, kind, parallelism, block_tokens):
    with engine(models / kind, **{parallelism: 2}) as llm:
        for length in LENGTHS:
            llm.assert_reloads(length, last_usable(length, block_tokens))
        assert 0.99 * (128 << 20) < llm.metric("vllm:kv_offload_cpu_capacity_bytes") <= 128 << 20
