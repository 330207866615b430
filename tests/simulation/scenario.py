"""What a seed draws: the model, the engine's settings, and how often each thing goes wrong."""

import math
import random
from dataclasses import dataclass, field

from vllm_kv_offload_plugin.vllm import compat

MAX_MODEL_LEN = 160
STEP_S = 0.01
LOOKUP_TIMEOUT_S = 6 * STEP_S
TRANSFER_TIMEOUT_S = 20 * STEP_S
WORD = 8


@dataclass
class Group:
    kind: str
    """full, mla, window, drafter, chunked, mamba, or ring, which can't be cached."""
    block: int
    width: int = 1
    """Words for each token, or in a Mamba state."""
    span: int = 0
    layers: tuple[int, ...] = (1,)
    """On each pipeline stage."""
    draft: bool = False
    """Whether a token's KV depends on the next token too, as EAGLE's does."""

    @property
    def words(self):
        return self.width * (1 if self.kind == "mamba" else self.block)


@dataclass
class Scenario:
    groups: list[Group]
    tp: int = 1
    pp: int = 1
    equal_ranks: int = 1
    blocks_outermost: bool = False
    async_scheduling: bool = False
    polling: bool = False
    drafts: int = 0
    lookahead: int = 0
    checkpoints: bool = False
    prefix_caching: bool = True
    match_unit: int | None = None
    """vLLM's `prefix_match_unit`."""
    dense_retention: bool = False
    priority: bool = False
    events: bool = False
    batch_tokens: int = 256
    max_running: int = 16
    inflight_loads: int | None = None
    device_blocks: int = 600
    host_tokens: int = 8000
    served: bool = True
    """False for an in-process engine, which steps only while a request is unfinished."""
    kv_role: str = "kv_both"
    """Only for a consumer does vLLM hold back a freed block that a step in flight may write."""
    multi: str | None = None
    """Our place in a MultiConnector: first or second."""
    settings: dict = field(default_factory=dict)
    tiers: list[dict] = field(default_factory=list)
    tier_steps: float = 0.0
    pack_chunks: int = 1
    wide_transit: bool = False
    """Whether several pieces fit in transit at once, as in a large pool."""
    keeps_few_forks: bool = False
    """Whether paths as short as these lose their dead ends."""

    is_overloaded: bool = False
    """Whether admission holds a request for any cost at all. These GPUs are too fast for it."""
    holds_long: bool = False
    """Whether only `max_hold_s` bounds a hold, and not the few steps that these prompts take."""

    calm: bool = False
    """One request at a time, no faults and room for all: hits must equal the reference's."""
    requests: int = 0
    hints: bool = False
    """Whether requests say when their conversations return, mostly wrongly."""
    copy_steps: float = 0.0
    rates: dict[str, float] = field(default_factory=dict)

    def has(self, kind):
        return any(group.kind == kind for group in self.groups)

    @property
    def chunk(self):
        cached = math.lcm(*(group.block for group in self.groups if group.kind != "ring"))
        chunk = cached * self.settings.get("blocks_per_chunk", 1)
        return math.lcm(chunk, *(group.block for group in self.groups))

    @property
    def host_bytes(self):
        block_bytes = [g.words * WORD * sum(g.layers) * self.tp for g in self.groups]
        blocks = [max(self.host_tokens, self.chunk) // g.block for g in self.groups]
        smallest = 4 * sum(
            size * self.chunk // g.block for size, g in zip(block_bytes, self.groups, strict=True)
        )
        wanted = sum(size * count for size, count in zip(block_bytes, blocks, strict=True))
        return max(wanted // self.equal_ranks, smallest * self.pp)


_MIXES = [
    ["full"],
    ["full"],
    ["mla"],
    ["mla", "ring"],
    ["window"],
    ["mamba"],
    ["window", "full"],
    ["window", "window", "full"],
    ["chunked", "full"],
    ["mamba", "full"],
    ["mamba", "mamba", "full"],
    ["mamba", "window", "full"],
    ["mla", "window", "ring"],
]
_EVENTS = {"abort": 0.06, "reset": 0.03, "sleep": 0.015}
_FAULTS = {"fail": 0.12, "refuse": 0.04, "late": 0.06, "never": 0.04}
_TIER_EVENTS = {"damage": 0.3, "empty RAM": 0.5}


def draw(rng: random.Random) -> Scenario:
    def chance(p):
        return rng.random() < p

    pp = rng.choice([1, 1, 1, 2])
    groups = _draw_groups(rng, pp)
    s = Scenario(groups, tp=rng.choice([1, 1, 2, 2, 4] if pp == 1 else [1, 2]), pp=pp)
    s.equal_ranks = s.tp if s.has("mla") else rng.choice([1, 1, min(s.tp, 2)])
    s.blocks_outermost = chance(0.3)
    s.async_scheduling = chance(0.5)
    s.polling = chance(0.5)
    s.drafts = rng.choice([0, 0, 1, 3])
    if s.drafts and chance(0.6) and groups[-1].kind in ("full", "mla"):
        s.lookahead, groups[-1].draft = 1, True
    s.checkpoints = chance(0.3)
    s.prefix_caching = s.has("mamba") or chance(0.7)
    s.dense_retention = chance(0.2)
    s.priority = chance(0.2)
    s.batch_tokens = rng.choice([16, 24, 64, 256])
    s.max_running = rng.choice([2, 4, 16])
    s.inflight_loads = rng.choice([None, None, 2])
    s.served = chance(0.7)
    s.settings = {
        "blocks_per_chunk": rng.choice([1, 1, 1, 2, 3]),
        "eviction_policy": rng.choice(["lru", "arc"]),
    }
    s.copy_steps = rng.choice([0, 0.5, 2, 8])
    s.requests = rng.randint(4, 12)
    s.calm = chance(0.2)
    if not s.calm:
        _draw_trouble(rng, s)
    return s


def draw_policy(rng, s):
    """From a generator of its own, so that a seed's other draws stay what they were."""
    if rng.random() < 0.5:
        s.settings["eviction_policy"] = "hazard"
    if not s.calm and rng.random() < 0.4:
        quotas = {"a": s.host_bytes // 2, "b": s.host_bytes // 4}
        s.settings |= {"tenant_quotas": quotas, "priority_range": [-1, 2]}


def draw_loads(rng, s):
    if rng.random() < 0.25:
        s.settings["sync_load_budget_bytes"] = rng.choice([500, 1 << 20])
    may_draft = compat.RELEASE != "0.34" and s.has("full") and not s.calm
    if may_draft and rng.random() < 0.3:
        for group in [group for group in s.groups if group.kind == "window"][:1]:
            group.kind = "drafter"
    s.kv_role = rng.choice(["kv_producer", "kv_both"])


def draw_spills(rng, s):
    """Few seeds would otherwise fill a device whose cache RAM can leave KV to."""
    if s.calm or not (s.has("full") or s.has("mla")):
        return
    if rng.random() < 0.2:
        s.prefix_caching, s.requests = True, rng.randint(16, 24)
        s.host_tokens = rng.choice([120, 250])
        if "tenant_quotas" in s.settings:
            s.settings["tenant_quotas"] = {"a": s.host_bytes // 2, "b": s.host_bytes // 4}
        s.device_blocks = int(rng.choice([1.2, 2]) * _longest_request_blocks(s))
        s.max_running, s.settings["store_threshold"] = rng.choice([1, 1, 2]), 0
        s.rates = {name: rate / 4 for name, rate in s.rates.items()}


def draw_admission(rng, s):
    if not s.calm and rng.random() < 0.5:
        s.is_overloaded = True
        s.settings["max_hold_s"] = rng.choice([5, 40]) * STEP_S
        s.holds_long = rng.random() < 0.7


def draw_tails(rng, s):
    if {group.kind for group in s.groups} == {"mamba", "full"} and rng.random() < 0.7:
        s.match_unit = 2


def draw_packs(rng, s):
    s.pack_chunks = rng.choice([1, 2, 3, 5, 250])
    for tier in s.tiers:
        tier["reads_parts"] = rng.random() < 0.5
        if not s.calm and rng.random() < 0.15:
            tier["max_write_bytes_per_day"] = rng.choice([5_000, 100_000])
    if s.tiers and not s.calm:
        s.settings["tier_min_tokens"] = rng.choice([0, 0, 20])
        if rng.random() < 0.25:  # Most prompts are then too long for RAM.
            s.host_tokens = rng.choice([24, 40, 60])
            s.settings.pop("tenant_quotas", None)


def draw_tiers(rng, s):
    if rng.random() < 0.5:
        return
    if s.calm:
        s.tiers, s.tier_steps = [{}], 0.5
        s.settings |= {"lookup_timeout_s": 1, "probe_timeout_s": 1}
        return
    for _ in range(rng.choice([1, 1, 2])):
        mode = rng.choice(["readwrite"] * 8 + ["read", "write"])
        s.tiers.append({"tokens": rng.choice([0, 0, 32]), "access_mode": mode})
    s.tier_steps = rng.choice([0, 0.5, 2, 5])
    s.rates |= {name: rate for name, rate in _TIER_EVENTS.items() if rng.random() < 0.5}


def _draw_groups(rng, pp):
    kinds = rng.choice(_MIXES)
    # vLLM serves chunked local attention only with equal block sizes.
    sizes = [4, 8] if rng.random() < 0.35 and "chunked" not in kinds else [rng.choice([4, 8])]
    groups = []
    for kind in kinds:
        block = max(sizes) if kind == "mamba" else rng.choice(sizes)
        layers = [rng.choice([1, 1, 2]) for _ in range(pp)]
        if pp > 1 and len(kinds) > 1 and rng.random() < 0.2:
            layers[rng.randrange(pp)] = 0
        span = {"window": rng.choice([3, 8, 13, 24]), "chunked": rng.choice([16, 24])}.get(kind, 0)
        width = rng.choice([2, 8, 40] if kind == "mamba" else [1, 2, 5])
        if "mamba" in kinds and compat.mislabels_mamba_states(max(sizes), block):
            block = max(sizes)
        groups.append(Group(kind, block, width, span, tuple(layers)))
    return groups


def _longest_request_blocks(s):
    return sum(
        {"ring": 1, "mamba": 4 + s.drafts}.get(g.kind, MAX_MODEL_LEN // g.block) for g in s.groups
    )


def _draw_trouble(rng, s):
    s.device_blocks = 2 + int(_longest_request_blocks(s) * rng.choice([1, 1, 1.3, 4]))
    s.host_tokens = rng.choice([1, 40, 120, 400, 8000])
    s.multi = rng.choice([None] * 8 + ["first", "second"])
    s.settings |= {
        "store_threshold": rng.choice([0, 0, 0, 0, 2]),
        "max_tracker_size": rng.choice([1, 20, 64000]),
        "offload_prompt_only": rng.random() < 0.1,
    }
    s.rates = {name: rate for name, rate in (_EVENTS | _FAULTS).items() if rng.random() < 0.4}
    if "never" in s.rates and rng.random() < 0.3:
        s.rates["never"] = 0.3  # Enough for quarantine to take most of the device.
