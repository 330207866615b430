"""A Mamba hybrid whose hits may end inside a block."""

from .harness import engine


def test_prompt_reloads_to_its_last_match_unit(models):
    with engine(models / "mamba", block_size=128, prefix_match_unit=16) as llm:
        for length, loaded in [(100, 96), (250, 240), (257, 256), (700, 688)]:
            llm.assert_reloads(length, loaded)
