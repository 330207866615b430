"""Names that vLLM's own connector takes, and that mean nothing here. See docs/migrating.md."""

_NEVER_SLOWS = "a slow tier always loses stores instead of slowing the engine"
_OWN_THREADS = "each tier has a fixed set of threads"
_USE_FS_TIER = (
    'Remove it. In place of FSOffloadingSpec, set cpu_bytes_to_use and "secondary_tiers": '
    '[{"type": "fs", "root_dir": ...}]; there is no GPUDirect Storage'
)
_NO_PEERS = (
    'Share KV through a "mooncake" or "valkey" tier, or an "fs" tier on a shared volume. For '
    "prefill and decode on separate engines, see docs/deploying.md"
)

NO_EFFECT = {
    "tier_poll_interval_s": "no tier is polled",
    "store_trigger": "all KV that may be reused is stored",
    "backpressure": _NEVER_SLOWS,
}
NO_EFFECT_IN_TIER = {
    "backpressure": _NEVER_SLOWS,
    "n_read_threads": _OWN_THREADS,
    "n_write_threads": _OWN_THREADS,
    "io_threads": _OWN_THREADS,
}
REFUSED = dict.fromkeys(
    ("root_dir", "fs_index_size", "fs_backend", "fs_backend_module_path", "gds_max_io_threads"),
    _USE_FS_TIER,
) | {
    "cpu_bytes_to_use_per_rank": "Use cpu_bytes_to_use, which covers all of a replica's ranks: "
    "multiply by the TP and PP sizes"
}
REFUSED_VALUES = {
    ("spec_name", "FSOffloadingSpec"): _USE_FS_TIER,
    ("store_trigger", "on_preemption"): "Remove it: all KV that may be reused is stored, a "
    "preempted request's included. To store less, set store_threshold",
}
REFUSED_CLIENTS = dict.fromkeys(
    [("client", "nixl-azure-blob"), ("client", "nixl-infinia")],
    'Only S3 is spoken here. Use an S3 endpoint, or an "fs" tier on a mounted share',
)
REFUSED_TIERS = {
    "p2p": _NO_PEERS,
    "kvcr": _NO_PEERS,
    "example": 'For a tier in memory, use "fs" with a root_dir under /dev/shm',
}
