"""Asks about a long document, pushes it out of the device's cache, and asks again."""

import logging
import os
import random
import sys

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEVICE_CACHE_TOKENS = 2048  # One document's worth, so that the next one replaces it.


def logbook(seed: int) -> list[dict[str, str]]:
    rng = random.Random(seed)
    ships = ["Heron", "Marigold", "North Star", "Osprey", "Juniper", "Silver Finch"]
    cargoes = ["timber", "salt", "wool", "apples", "copper", "tea"]
    entries = [
        f"On day {day} the {rng.choice(ships)} brought {rng.randint(2, 90)} tons of "
        f"{rng.choice(cargoes)} into the harbour."
        for day in range(1, 91)
    ]
    text = f"Logbook {seed}.\n" + "\n".join(entries) + "\nWhat is this logbook about?"
    return [{"role": "user", "content": text}]


def main() -> bool:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    # One process starts sooner. And vLLM kills an engine's process that takes 5 s to end, with or
    # without a connector, whereupon Python warns that vLLM's shared memory has leaked.
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        os.environ |= {"TORCH_CPU_PLATFORM": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    from vllm import LLM, SamplingParams

    print(f"Starting {MODEL} on the {'GPU' if on_gpu else 'CPU'}...", flush=True)
    llm = LLM(
        MODEL,
        kv_transfer_config={
            "kv_connector": "KVOffloadConnector",
            "kv_role": "kv_producer",
            "kv_connector_extra_config": {"cpu_bytes_to_use": "1GiB"},
        },
        dtype="auto" if on_gpu else "float32",
        enforce_eager=True,
        block_size=32,
        max_model_len=DEVICE_CACHE_TOKENS,
        kv_cache_memory_bytes=256 << 20,
        num_gpu_blocks_override=DEVICE_CACHE_TOKENS // 32 + 1,
        disable_log_stats=False,
        use_tqdm_on_load=False,
    )

    def ask(seed: int, max_tokens: int = 24):
        sampling = SamplingParams(temperature=0, max_tokens=max_tokens)
        return llm.chat(logbook(seed), sampling, use_tqdm=False)[0]

    ask(0, max_tokens=1)  # Warms the engine up, so that the first time below is a fair one.
    cold = ask(1)
    for other in (2, 3):
        ask(other, max_tokens=1)
    warm = ask(1)

    loaded = next(m.value for m in llm.get_metrics() if m.name == "vllm:external_prefix_cache_hits")
    match = cold.outputs[0].token_ids == warm.outputs[0].token_ids
    print(f"Answer: {warm.outputs[0].text!r}")
    print(f"Time to first token, computed:        {cold.metrics.first_token_latency:.3f} s")
    print(f"Time to first token, loaded from RAM: {warm.metrics.first_token_latency:.3f} s")
    print(f"Tokens loaded: {loaded} of {len(warm.prompt_token_ids)}")
    print(f"Answers match: {'yes' if match else 'NO'}")
    return match and loaded > 0


if __name__ == "__main__":
    sys.exit(not main())
