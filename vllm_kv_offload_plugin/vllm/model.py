"""What both halves know of the engine's model, in our own types."""

from dataclasses import dataclass

from ..cache.groups import KVGroup, KVLayout
from ..observe.events import GroupLabel


@dataclass(frozen=True)
class Model:
    layout: KVLayout
    vllm_group_ids: tuple[int, ...]
    """vLLM's id of each of the layout's groups."""
    layer_names: tuple[tuple[str, ...], ...]
    """Each group's layers on this pipeline stage."""
    event_labels: tuple[GroupLabel, ...]
    """Empty if the engine publishes no KV events."""
    hash_tokens: int
    max_tokens: int
    """Of one request."""
    prompt_state_tokens: int
    """vLLM keeps a Mamba state at a prompt's last multiple of this, unasked. 0 without Mamba."""
    resumes_inside_blocks: bool
    """Whether vLLM does, as with `prefix_match_unit`."""
    has_tails: bool
    """Whether a request can resume inside a chunk, from a Mamba state and attention KV alone."""
    prompt_only: bool
    has_gaps: bool
    """Whether even full attention's block table can have null blocks."""
    states_lag: bool
    """With drafts, an earlier pipeline stage saves a Mamba state only in its next step."""
    step_tokens: int
    """The most that a decode step adds to a request."""
    has_priorities: bool
    may_load_in_step: bool
    """Whether a load may run just before the forward pass that needs it."""
    idle_reason: str | None
    """Why nothing can ever be stored, if so."""

    @property
    def groups_and_ids(self) -> list[tuple[KVGroup, int]]:
        return list(zip(self.layout.groups, self.vllm_group_ids, strict=True))
