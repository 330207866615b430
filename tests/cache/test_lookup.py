import math

from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_kv_offload_plugin.cache.groups import Kind, KVGroup, KVLayout
from vllm_kv_offload_plugin.cache.lookup import Answer, longest_expected, longest_ready

M, P, H = Answer


def tokens_read(group, end):
    """The earlier tokens whose KV the token at `end` reads, from each kind's definition."""
    if group.kind is Kind.SLIDING_WINDOW:
        return [t for t in range(end) if end - t <= group.span_tokens]
    if group.kind is Kind.CHUNKED_LOCAL:
        return [t for t in range(end) if t // group.span_tokens == end // group.span_tokens]
    return [end - 1] if group.kind is Kind.MAMBA else range(end)


def oracle(layout, answers, start, limit, good):
    def serves(group, end):
        blocks = {t // group.block_tokens for t in tokens_read(group, end) if t >= start}
        row = answers[group.index]
        return end <= len(row) * group.block_tokens and all(row[b] in good for b in blocks)

    ends = range(0, limit + 1, layout.chunk_tokens)
    return max([start, *(e for e in ends if e and all(serves(g, e) for g in layout.groups))])


@st.composite
def lookups(draw):
    groups = tuple(
        KVGroup(index, kind, draw(st.sampled_from([1, 2, 3, 4])), draw(st.integers(1, 14)))
        for index, kind in enumerate(draw(st.lists(st.sampled_from(Kind), min_size=1, max_size=4)))
    )
    block = math.lcm(*(group.block_tokens for group in groups))
    layout = KVLayout(groups, block * draw(st.integers(1, 3)))
    tokens = layout.chunk_tokens * draw(st.integers(0, 10))
    rng = draw(st.randoms(use_true_random=True))
    answers = []
    for group in groups:
        weights = [rng.choice([0, 1, 10]), rng.choice([0, 1]), 20]
        answers.append(bytes(rng.choices([M, P, H], weights, k=tokens // group.block_tokens)))
    return (
        layout,
        answers,
        block * draw(st.integers(0, 4)),
        max(tokens + draw(st.integers(-9, 9)), 0),
    )


@settings(max_examples=1500)
@given(lookups())
def test_lookup_equals_brute_force(lookup):
    assert longest_ready(*lookup) == oracle(*lookup, good={H})
    assert longest_expected(*lookup) == oracle(*lookup, good={H, P})


def test_the_minimum_over_groups_is_not_the_answer():
    layout = KVLayout((KVGroup(0, Kind.MAMBA, 4), KVGroup(1, Kind.FULL, 4)), 4)
    states, attention = bytes([H, M, M, H]), bytes([H, H, H, M])
    assert longest_ready(layout, [states, attention], 0, 16) == 4
