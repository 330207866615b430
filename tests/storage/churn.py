"""A process that writes to an fs tier and checks its reads: ROOT BOUND RECORD_BYTES SEED."""

import hashlib
import os
import random
import sys
import time

import numpy as np

from vllm_kv_offload_plugin import Record
from vllm_kv_offload_plugin.storage import create_tiers
from vllm_kv_offload_plugin.storage.format import record


def content(number, size):
    return hashlib.sha256(b"%d" % number).digest(), np.full(size // 4, number, np.uint32).view(
        np.uint8
    )


def main(root, bound, size, seed):
    (tier,) = create_tiers([{"type": "fs", "root_dir": root, "max_bytes": bound}])
    tier.open()
    rng, numbers = random.Random(seed), range(5 * bound // size)
    while True:
        batch = [content(number, size) for number in rng.sample(numbers, 4)]
        present = tier.refresh([Record(key, (), time.time_ns()) for key, _ in batch])
        for (key, data), there in zip(batch, present, strict=True):
            if not there:
                written = tier.write([Record(key, record.seal(key, [data]), time.time_ns())])
                os.write(1, b"wrote %d\n" % (written * size))
                continue
            target = Record(key, record.blank([np.empty(size, np.uint8)]))
            (stored,) = tier.read([target])
            if stored is not None:
                right = (
                    record.is_intact(key, target.buffers, stored)
                    and (target.buffers[0] == data).all()
                )
                os.write(1, b"%s %d\n" % (b"read" if right else b"WRONG", size))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
