"""What the scheduler half knows of a request as such. Each job keeps the rest in its own record."""

from ..cache.context import ReqContext
from ..cache.keys import Keys
from ..logs import ThrottledWarning
from ..observe.events import MediaItem, Origin
from ..storage.work import Adapter
from ..vllm.model import Model
from ..vllm.protocols import DeviceCache, Request
from . import params
from .hints import hints_of
from .phases import NEXT_PHASES, Phase

_warn = ThrottledWarning()


class Tracked:
    __slots__ = (
        "_device",
        "_hashes_in_chunk",
        "_keys",
        "_model",
        "awaits_prefill",
        "context",
        "hints",
        "max_load_tokens",
        "max_offload_tokens",
        "phase",
        "request",
    )

    def __init__(
        self, request: Request, context: ReqContext, model: Model, device: DeviceCache
    ) -> None:
        self.request = request
        self.context = context
        self.hints = hints_of(context)
        self.phase = Phase.QUEUED
        self.max_load_tokens = self.max_offload_tokens = params.UNLIMITED
        self.awaits_prefill = False
        if context.kv_transfer_params:
            self.max_load_tokens = params.token_limit(context, "max_load_tokens")
            self.max_offload_tokens = params.token_limit(context, "max_offload_tokens")
            self.awaits_prefill = params.flag(context, "await_prefill")
        self._model = model
        self._device = device
        self._keys = Keys()
        self._hashes_in_chunk = model.layout.chunk_tokens // model.hash_tokens

    def enter(self, phase: Phase) -> None:
        if phase not in NEXT_PHASES[self.phase]:
            _warn("A request went from %s to %s. Please report this.", self.phase.name, phase.name)
        self.phase = phase

    def current_keys(self) -> Keys:
        """Its keys, by the hashes that vLLM has now. A new object, if any of those has changed."""
        hashes, keys, step = self.request.block_hashes, self._keys, self._hashes_in_chunk
        known = keys.count * step
        # vLLM drops a session's last token at each new input. Hashes are chained, so one tells.
        if self.request.resumable and known and hashes[known - 1 : known] != [keys[keys.count - 1]]:
            keys = self._keys = Keys()
            known = 0
        if known + step <= len(hashes):
            first = known + step - 1
            keys.extend(hashes[first::step] if first else hashes)
        return keys

    @property
    def length(self) -> int:
        return self.request.num_tokens

    @property
    def adapter(self) -> Adapter | None:
        lora = self.request.lora_request
        return Adapter(lora.lora_int_id, lora.lora_path) if lora else None

    def origin(self) -> Origin | None:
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
        # The last token must be computed for its logits, and vLLM can't rewind a Mamba state.
        tokens = self.request.num_tokens - 1
        if self.max_load_tokens >= tokens:
            return tokens
        device_hit = self.device_hit() if device_hit is None else device_hit
        return min(tokens, device_hit + self.max_load_tokens)

    def may_load_from(self, locality: str | None) -> bool:
        return params.may_load_from(self.context.kv_transfer_params, locality)
