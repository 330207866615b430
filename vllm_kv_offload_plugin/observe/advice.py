"""Turns the counts of missed tokens into the one change that would gain the most."""

from collections.abc import Mapping

from .breakdown import Reason

ADVICE = {
    Reason.NEVER_SEEN: "no prompt repeats an earlier one's start. Look for a time or an id early "
    "in the prompt, a cache_salt for each request, or a router that scatters a chat's turns",
    Reason.EVICTED: "KV is evicted before it is asked for again. Raise cpu_bytes_to_use, or add a "
    "tier; `kv-offload plan` says by how much",
    Reason.DECLINED: "the prompts that come back were not stored. Check store_threshold, "
    "tenant_quotas and max_offload_tokens, or raise cpu_bytes_to_use",
    Reason.NO_RESUME_POINT: "prompts part from earlier ones where no window or state was kept. "
    "Check whether the chat template rewrites earlier turns",
    Reason.TOO_SLOW: "KV does not arrive in time. Check the tiers' rates with `kv-offload bench`, "
    "and lookup_timeout_s",
    Reason.NOT_ASKED: "prompts are too short to wait for the tiers. See tier_min_tokens",
    Reason.TIER_FAULT: "tiers or copies fail. See the earlier warnings, and `kv-offload check`",
    Reason.REQUEST_LIMIT: "requests forbid it, as by max_load_tokens or prompt_logprobs",
    Reason.LAST_CHUNK: "prompts are short beside a chunk. Lower blocks_per_chunk or block_size",
}
_DEVICE_ADVICE = (
    "the device's own cache holds all that comes back. Offloading helps only once it doesn't"
)
# Every first prompt is new, and every prompt has a last chunk.
UNAVOIDABLE = (Reason.NEVER_SEEN, Reason.NOT_ASKED, Reason.LAST_CHUNK)


def why_nothing_loads(misses: Mapping[Reason, float], device_tokens: float) -> str:
    causes = {ADVICE[reason]: n for reason, n in misses.items() if reason not in UNAVOIDABLE}
    causes[_DEVICE_ADVICE] = device_tokens
    advice = max(causes, key=causes.__getitem__)
    if causes[advice] < sum(misses.values()) / 10:
        return ADVICE[max(UNAVOIDABLE, key=lambda reason: misses.get(reason, 0))]
    return advice
