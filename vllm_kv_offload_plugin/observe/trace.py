"""A request as a line of a trace for `kv-offload plan`. It holds no text or tokens."""

import hashlib
import json
from typing import NamedTuple

from ..cache.keys import Keys
from ..cache.sizes import KVSizes


class TraceRow(NamedTuple):
    unix_seconds: float
    prompt_tokens: int
    output_tokens: int
    keys: Keys

    def line(self, chunk_tokens: int, secret: bytes, sizes: KVSizes | None = None) -> bytes:
        """Without `secret`, anyone could test a guessed prompt: vLLM's seed is public."""
        chunks = range(min(self.prompt_tokens // chunk_tokens, len(self.keys)))
        # 48 bits, which every JSON reader holds exactly.
        digests = (hashlib.blake2b(self.keys[n], key=secret, digest_size=6) for n in chunks)
        ids = [int.from_bytes(digest.digest()) for digest in digests]
        if self.prompt_tokens > len(ids) * chunk_tokens:
            ids.append(0)  # The partial last block, which is never stored.
        fields: dict[str, object] = {
            "timestamp": round(self.unix_seconds * 1000, 3),
            "input_length": self.prompt_tokens,
            "output_length": self.output_tokens,
            "block_tokens": chunk_tokens,
            "hash_ids": ids,
        }
        if sizes:
            fields["kv_groups"] = sizes.as_json()
        return json.dumps(fields, separators=(",", ":")).encode() + b"\n"
