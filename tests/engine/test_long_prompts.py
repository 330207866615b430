"""A small pool in front of a large disk."""

from .harness import engine, prompt, transfer_config


def test_prompt_of_four_times_ram_comes_back_from_disk_and_damage_is_computed(models, tmp_path):
    tiers = [{"type": "fs", "root_dir": str(tmp_path)}]
    config = transfer_config(
        cpu_bytes_to_use="1MiB", secondary_tiers=tiers, load_or_recompute=False
    )
    tokens = prompt(1900, "long")
    with engine(models / "full", config) as llm:
        cold = llm.ask(tokens, 1).tokens
        llm.empty_ram()
        assert llm.ask(tokens, 1) == (cold, 1888)

        llm.empty_ram()
        packs = [file for file in tmp_path.rglob("*.kv") if file.stat().st_size > 64 << 10]
        middle = sorted(packs, key=lambda file: file.name[16:24])[len(packs) // 2]
        middle.write_bytes(middle.read_bytes()[:-1000] + bytes(1000))
        assert llm.ask(tokens, 1).tokens == cold
        llm.empty_ram()
        assert llm.metric("vllm:kv_offload_load_failures") == 1
        assert llm.ask(tokens, 1) == (cold, 1888)
