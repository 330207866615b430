"""What the checks for new weights cost. `python -m benchmarks.fingerprint [DEVICE]`"""

import sys
import time
import timeit
from functools import partial

import torch

from vllm_kv_offload_plugin.worker.weights import digest_tensors, sample_tensors

_TENSORS, _TENSOR_BYTES = 500, 2_000_000


def main(device: str = "cpu") -> None:
    tensors = [torch.ones(_TENSOR_BYTES, dtype=torch.uint8, device=device) for _ in range(_TENSORS)]
    named = [(str(number), tensor) for number, tensor in enumerate(tensors)]
    timer = time.process_time if device == "cpu" else time.perf_counter
    whole = min(timeit.repeat(partial(digest_tensors, named), timer=timer, number=1, repeat=5))
    sample = min(timeit.repeat(partial(sample_tensors, tensors), timer=timer, number=1, repeat=20))
    print(f"Every byte: {whole / (_TENSORS * _TENSOR_BYTES) * 1e9:.2f} s for each GB")
    print(f"A sample of {_TENSORS} tensors: {sample * 1e3:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
