"""What the scheduler half knows of a request as such."""

import secrets
from collections.abc import Callable, Sequence

from ..cache.context import ReqContext
from ..cache.keys import Keys
from ..logs import ThrottledWarning
from ..observe.breakdown import Breakdown
from ..observe.events import MediaItem, Origin
from ..tiering.request import Owner
from ..vllm.model import Model
from ..vllm.protocols import DeviceCache, Request
from . import params
from .hints import hints_of
from .naming.content_hashes import ContentHashes, NamedMedia
from .phases import NEXT_PHASES, Phase

_warn = ThrottledWarning()


class Tracked:
    def __init__(
        self,
        request: Request,
        context: ReqContext,
        model: Model,
        device: DeviceCache,
        keys_of: Callable[[Sequence[bytes]], Keys],
    ) -> None:
        self.request = request
        self.context = context
        self.hints = hints_of(context, request.session_id)
        self.phase = Phase.QUEUED
        self.breakdown = Breakdown()
        self.hit_tokens: int | None = None
        """When it last got blocks. None before the first time."""
        self.backed_up: tuple[int, int] | None = None
        """How many chunks the tiers have been offered, and their time of use."""
        self.max_load_tokens = self.max_offload_tokens = params.UNLIMITED
        self.awaits_prefill = False
        if context.kv_transfer_params:
            self.max_load_tokens = params.token_limit(context, "max_load_tokens")
            self.max_offload_tokens = params.token_limit(context, "max_offload_tokens")
            self.awaits_prefill = params.flag(context, "await_prefill")
        if self.hints.stores_nothing:
            self.max_offload_tokens = 0
        self._model = model
        self._device = device
        self._keys, self._keys_of = Keys(), keys_of
        self._hashes_in_chunk = model.layout.chunk_tokens // model.hash_tokens
        self._adapter: bytes | None = None if request.lora_request else b""
        """The digest of its adapter's content. None while that is unknown."""
        self._items = len(request.mm_features)
        self._media: Sequence[NamedMedia] = ()
        self._content_hashes: ContentHashes | None = None

    def name_media(self, media: Sequence[NamedMedia]) -> None:
        self._media = media
        self._name_by_content()

    def name_adapter(self, content: bytes | None) -> bool:
        """Returns whether that changes what it may load. Keys that were in use never change."""
        if content and self._adapter is None and (self.max_load_tokens or self.max_offload_tokens):
            self._adapter = content
            self._name_by_content()
            return True
        if content and content == self._adapter:
            return False
        could_load, self.max_load_tokens, self.max_offload_tokens = self.max_load_tokens, 0, 0
        return could_load > 0

    def _name_by_content(self) -> None:
        if self._adapter or self._media:
            lookahead = self._device.block_pool.num_hash_lookahead_tokens
            self._keys = Keys()
            self._content_hashes = ContentHashes(
                self._adapter or b"", self._media, self._model.hash_tokens, lookahead
            )

    def _bar_later_media(self) -> None:
        """A session's further inputs pass no hook. Random names make sure that nothing hits."""
        places = [item.mm_position for item in self.request.mm_features[self._items :]]
        self._items += len(places)
        self.stop_offloading_at(places[0].offset)
        later = [
            NamedMedia(secrets.token_bytes(), at.offset, at.offset + at.length) for at in places
        ]
        self.name_media([*self._media, *later])

    def stop_offloading_at(self, token: int) -> None:
        """No KV that depends on this token may leave the device."""
        tokens = max(token - self._device.block_pool.num_hash_lookahead_tokens, 0)
        self.max_offload_tokens = min(self.max_offload_tokens, tokens)

    def enter(self, phase: Phase) -> None:
        if phase not in NEXT_PHASES[self.phase]:
            _warn("A request went from %s to %s. Please report this.", self.phase.name, phase.name)
        self.phase = phase

    def hashes(self) -> Sequence[bytes]:
        """vLLM's prefix hashes, with content in the place of an adapter's or an image's name."""
        if self.request.resumable and len(self.request.mm_features) > self._items:
            self._bar_later_media()
        own = self._content_hashes
        return own.of(self.request) if own else self.request.block_hashes

    def current_keys(self) -> Keys:
        """Its keys, by the hashes that it has now. A new object, if any of those has changed."""
        hashes, keys, step = self.hashes(), self._keys, self._hashes_in_chunk
        known = keys.count * step
        # vLLM drops a session's last token at each new input. Hashes are chained, so one tells.
        if self.request.resumable and known and hashes[known - 1 : known] != [keys[keys.count - 1]]:
            keys = self._keys = Keys()
            known = 0
        if known + step <= len(hashes):
            first = known + step - 1
            new = hashes[first::step] if first else hashes
            if known:
                keys.extend(new)
            else:
                keys = self._keys = self._keys_of(new)
        return keys

    def device_hash(self, chunks: int) -> bytes:
        """What vLLM's own cache calls its first so many chunks. A key may differ from that."""
        return self.request.block_hashes[chunks * self._hashes_in_chunk - 1]

    @property
    def length(self) -> int:
        return self.request.num_tokens

    @property
    def is_kept(self) -> bool:
        """Whether a pin or a hint will keep its KV in RAM."""
        return self.context.is_pinned or bool(self.hints.retains)

    def owner(self) -> Owner:
        return Owner(self.context, self.current_keys(), self._origin(), self.breakdown)

    def _origin(self) -> Origin | None:
        if not self._model.event_labels:
            return None
        request, lora = self.request, self.request.lora_request
        is_plain = not request.resumable and request.prompt_embeds is None
        return Origin(
            self.current_keys(),
            request.block_hashes if is_plain else None,
            request.all_token_ids,
            lora.lora_int_id if lora else None,
            lora.lora_name if lora else None,
            request.cache_salt,
            [
                MediaItem(item.identifier, (at := item.mm_position).offset, at.offset + at.length)
                for item in request.mm_features
            ],
        )

    def device_hit(self) -> int:
        return self._device.get_num_cached_tokens(self.request)

    def loadable_tokens(self, device_hit: int | None = None) -> int:
        if self.request.skip_reading_external_kv or not self.max_load_tokens:
            return 0
        if self._adapter is None:
            return 0
        # The last token must be computed for its logits, and vLLM can't rewind a Mamba state.
        tokens = self.request.num_tokens - 1
        if self.max_load_tokens >= tokens:
            return tokens
        device_hit = self.device_hit() if device_hit is None else device_hit
        return min(tokens, device_hit + self.max_load_tokens)

    def may_load_from(self, locality: str | None) -> bool:
        return params.may_load_from(self.context.kv_transfer_params, locality)
