"""Names images, audio and video by the tensors that the model gets, and not by vLLM's ids.

An id may come from a counter or from a client, and nothing shows which. vLLM's own caches go by
it all the same, so KV can be trusted only while its id has stood for one content.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from cachetools import LRUCache

from ...messages import MediaSettings
from ...vllm.media import digest_item
from ..requests import Tracked
from .content_hashes import NamedMedia

# An id is forgotten only after more others have come than vLLM's caches can hold.
_FEWEST_IDS = 1 << 16


class _Seen(NamedTuple):
    content: bytes | None
    """None if it is unknown, or if there were several."""
    data: Callable[[], object] = lambda: None
    """vLLM passes one object for all uses of a cached item, which need not be read again."""


class MediaContents:
    def __init__(
        self, settings: MediaSettings, requests: Mapping[str, Tracked], device_blocks: int
    ) -> None:
        self._settings, self._live = settings, requests
        self._seen: LRUCache[int, _Seen] = LRUCache(max(_FEWEST_IDS, device_blocks))

    def name(self, tracked: Tracked) -> None:
        named = []
        for item in tracked.request.mm_features:
            content, at = self._content_of(item), item.mm_position
            if content is None:
                tracked.stop_offloading_at(at.offset)
            else:
                named.append(NamedMedia(content, at.offset, at.offset + at.length))
        tracked.name_media(named)

    def _content_of(self, item: Any) -> bytes | None:
        key = hash(item.identifier)  # A client chooses its length.
        seen = self._seen.get(key)
        if seen and (seen.content is None or (item.data and seen.data() is item.data)):
            return seen.content
        content = digest_item(item, self._settings)
        if seen and seen.content != content:
            content = None
            self._distrust(item.identifier)
        self._seen[key] = _Seen(content, weakref.ref(item.data)) if content else _Seen(None)
        return content

    def _distrust(self, identifier: str) -> None:
        for tracked in self._live.values():
            for item in tracked.request.mm_features:
                if item.identifier == identifier:
                    tracked.stop_offloading_at(item.mm_position.offset)
