"""The connector in `LLM(...)`. Usage: python examples/offline.py [MODEL]"""

import sys

from vllm import LLM, SamplingParams
from vllm.config import KVTransferConfig

if __name__ == "__main__":
    llm = LLM(
        sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct",
        enforce_eager=True,
        kv_cache_memory_bytes=1 << 30,
        kv_transfer_config=KVTransferConfig(
            kv_connector="KVOffloadConnector",
            kv_role="kv_producer",
            kv_connector_extra_config={"cpu_bytes_to_use": "2GiB"},
        ),
    )
    prompt = "The tide came in, and the tide went out. " * 40 + "Then"
    for _ in range(2):
        (output,) = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=8))
        print(f"{output.num_cached_tokens} tokens cached: {output.outputs[0].text!r}")
        llm.reset_prefix_cache()  # Empties the device's cache, and leaves RAM alone.
