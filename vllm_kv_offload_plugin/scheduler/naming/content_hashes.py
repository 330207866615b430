"""Prefix hashes that cover an adapter's and the media's content, where vLLM's cover their names.

A change here changes stored keys.
"""

import hashlib
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from ...vllm.protocols import Request


class NamedMedia(NamedTuple):
    content: bytes
    start: int
    stop: int


class ContentHashes:
    """One for each of vLLM's. Those of the plain text before the first item are vLLM's own."""

    def __init__(
        self, adapter: bytes, media: Sequence[NamedMedia], hash_tokens: int, lookahead: int
    ) -> None:
        self._adapter, self._media = adapter, media
        self._starts = [item.start for item in media]
        self._reaches = list(accumulate((item.stop for item in media), max))  # Items may overlap.
        self._size, self._lookahead = hash_tokens, lookahead
        self._hashes: list[bytes] = []
        self._last_of_vllm: list[bytes] = []

    def of(self, request: Request) -> list[bytes]:
        theirs, own = request.block_hashes, self._hashes
        if theirs[len(own) - 1 : len(own)] != self._last_of_vllm:  # A session has dropped a token.
            own.clear()
        for number in range(len(own), len(theirs)):
            own.append(self._hash(request, number))
        self._last_of_vllm = theirs[len(own) - 1 : len(own)]
        return own

    def _hash(self, request: Request, number: int) -> bytes:
        theirs, start = request.block_hashes[number], number * self._size
        stop = start + self._size + self._lookahead
        if not (self._adapter or self._media[0].start < stop):
            return theirs
        if request.resumable or request.prompt_embeds is not None:
            tokens = theirs  # Token ids don't tell all that such a request's KV was made from.
        else:
            ids = request.all_token_ids[start:stop]
            tokens = struct.pack(f"<{len(ids)}q", *ids)
        parent = self._hashes[-1] if number else ascii(request.cache_salt or "").encode()
        parts = [b"%d" % start, parent, self._adapter, tokens]
        for item in self._media[
            bisect_right(self._reaches, start) : bisect_left(self._starts, stop)
        ]:
            if item.stop > start:
                parts.append(b"%d %d %s" % (item.start, item.stop, item.content))
        framed = b"".join([b"%d:%s" % (len(part), part) for part in parts])
        return hashlib.sha256(framed).digest()[: len(theirs)]
