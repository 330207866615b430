"""As much of vLLM's scheduler objects as we use. A test checks each name against vLLM's own."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, Protocol


class Lora(Protocol):
    lora_int_id: int
    lora_name: str
    lora_path: str
    load_inplace: bool


class Request(Protocol):
    request_id: str
    status: Enum
    kv_transfer_params: object
    """Client input."""
    kv_hints: Any
    session_id: str | None
    lora_request: Lora | None
    cache_salt: str | None
    mm_features: Sequence[Any]
    prompt_embeds: object
    resumable: bool
    """Whether it is a streaming session, whose prompt grows."""
    skip_reading_external_kv: bool
    all_token_ids: Sequence[int]
    block_hashes: list[bytes]
    priority: int
    """Lower is more urgent."""
    max_tokens: int
    num_prompt_tokens: int
    num_output_tokens: int
    num_tokens: int
    num_computed_tokens: int
    num_in_flight_tokens: int
    shared_prefix_boundary: int
    """vLLM ends a prefill step here, and caches the window or state."""


class Block(Protocol):
    block_id: int
    block_hash: bytes | None
    block_hash_num_tokens: int | None
    ref_cnt: int
    is_null: bool


Tables = Sequence[Sequence[Block]]
"""A request's blocks, for each of vLLM's groups."""


class BlockPool(Protocol):
    blocks: Sequence[Block]
    num_gpu_blocks: int
    num_hash_lookahead_tokens: int
    kv_event_queue: list[Any]

    def get_num_free_blocks(self) -> int: ...
    def get_cached_block(self, block_hash: bytes, groups: list[int], /) -> list[Block] | None: ...
    def touch(self, blocks: Sequence[Block], /) -> None: ...
    def free_blocks(self, blocks: Iterable[Block], /, evict_first: bool = False) -> None: ...
    def unpin_blocks(self, blocks: Iterable[Block], on_reuse: Callable[[Block], None]) -> None: ...
    def evict_blocks(self, block_ids: set[int]) -> None: ...


class Coordinator(Protocol):
    single_type_managers: Sequence[Any]

    def get_blocks(self, request_id: str) -> Tables: ...


class DeviceCache(Protocol):
    """vLLM's `KVCacheManager`."""

    block_pool: BlockPool
    coordinator: Coordinator
    enable_caching: bool

    def get_num_cached_tokens(self, request: Request) -> int: ...


class NewRequest(Protocol):
    req_id: str
    num_computed_tokens: int


class RunningRequests(Protocol):
    req_ids: list[str]
    num_computed_tokens: list[int]


StateOffer = tuple[int, int, int]
"""vLLM's ids of a group and a block, and the tokens whose Mamba state that block holds."""


class BlockState(Protocol):
    boundary_state_offloads: Mapping[str, Sequence[StateOffer]]


class Step(Protocol):
    """vLLM's `SchedulerOutput`."""

    scheduled_new_reqs: Sequence[NewRequest]
    scheduled_cached_reqs: RunningRequests
    scheduled_spec_decode_tokens: Mapping[str, Sequence[int]]
    num_scheduled_tokens: Mapping[str, int]
    total_num_scheduled_tokens: int
    preempted_req_ids: set[str] | None
    kv_connector_block_state: BlockState
