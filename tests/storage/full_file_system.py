"""Run in a mount namespace: writes five times what a small file system holds."""

import sys

from vllm_kv_offload_plugin.testing.tiers import open_tier

from .requests import Prompt

tier = open_tier({"type": "fs", "root_dir": sys.argv[1], "max_bytes": "1GiB"})
for number in range(100):
    prompt = Prompt(tier, [number] * 25)
    prompt.write()
    assert prompt.hit() == 25, number
assert Prompt(tier, [0] * 25).hit() == 0
assert Prompt(tier, [95] * 25).hit() == 25
