"""What a request can say, and what the engine records of it."""

import json

import pytest

from vllm_kv_offload_plugin import OffloadingManager, Policy
from vllm_kv_offload_plugin.cli import main
from vllm_kv_offload_plugin.config import ConfigError

from ..simulation.copies import SimulatedSpec
from ..simulation.model import Script
from ..simulation.scripts import ask, next_turn
from .test_tiers import from_tiers

# The default policy may rightly prefer an old prompt to a flood.
LRU = {"eviction_policy": "lru"}


def flood(world):
    for seed in range(8):
        world.serve(ask(81, f"flood {seed}"))


@pytest.mark.parametrize(("tenant", "hit"), [("paying", 40), ("other", 0), (["junk"], 0)])
def test_a_tenant_keeps_its_quota(start, tenant, hit):
    size = start("full", host_tokens=240).halves[0]._settings.cpu_bytes_to_use
    settings = LRU | {"tenant_quotas": {"paying": size // 4}}
    world = start("full", host_tokens=240, settings=settings)
    world.serve(ask(41), tenant=tenant)
    flood(world)
    assert world.serve(ask(41)) == hit


@pytest.mark.parametrize(("allowed", "hit"), [([0, 0], 0), ([0, 4], 40)])
def test_priority_counts_within_the_operators_range(start, allowed, hit):
    world = start("full", host_tokens=240, settings=LRU | {"priority_range": allowed})
    world.serve(ask(41), priority=10**9)
    flood(world)
    assert world.serve(ask(41)) == hit


@pytest.mark.parametrize("groups", [("full",), ("window", "full"), ("mamba", "full")], ids="+".join)
@pytest.mark.parametrize("ending", [None, "release", "another tenant's release", "expiry"])
def test_a_retained_prefix_stays_until_released_or_expired(start, groups, ending):
    world = start(*groups, host_tokens=240, settings=LRU | {"max_retained_share": 0.5})
    lease = {"lease_id": "chat", "ttl_s": 60}
    world.serve(ask(41), hints=["cpu.retain"], lease=lease)
    if ending == "expiry":
        world.timeline.pass_time(61)
    elif ending:
        tenant = {} if ending == "release" else {"tenant": "other"}
        world.serve(ask(3, "bye"), hints=["cpu.release"], lease=lease, **tenant)
    flood(world)
    flood(world)
    assert world.serve(ask(41)) == (0 if ending in ("release", "expiry") else 40)


def test_only_a_share_of_ram_can_be_retained(start):
    world = start("full", host_tokens=240, settings=LRU)
    for seed in range(3):
        world.serve(ask(41, seed), hints=["cpu.retain"], lease={"lease_id": str(seed)})
    flood(world)
    assert [world.serve(ask(41, seed)) for seed in range(3)] == [40, 0, 0]


@pytest.mark.parametrize(
    ("matchers", "hit"),
    [
        ([], 0),
        ([{"medium": "CPU"}], 0),
        ([{"locality": "LOCAL"}], 0),
        ([{"medium": "storage", "locality": "remote"}], 40),
        ("nonsense", 40),
    ],
)
def test_kv_load_tiers(start, matchers, hit):
    world = start("full", tiers=[{"locality": "REMOTE"}], settings={"lookup_timeout_s": 1})
    world.serve(ask(41))
    assert from_tiers(world, ask(41), kv_load_tiers=matchers) == hit


def test_a_prefix_that_is_hot_on_the_device_stays_in_ram(start):
    world = start("full", host_tokens=240)
    for number in range(12):
        for name, script in {"hot": ask(41), "cold": ask(81, number + 1)}.items():
            world.submit(f"{name} {number}", script)
            world.drain()
    assert not world.total("load_bytes")
    assert world.serve(ask(41)) == 40


class Stubborn(Policy):
    """Declines every newcomer that it may."""

    def __init__(self, capacity_chunks, chunk_tokens):
        super().__init__(capacity_chunks, chunk_tokens)
        self.candidates = {}

    def add_candidate(self, run):
        self.candidates[run] = None

    def remove_candidate(self, run):
        self.candidates.pop(run, None)

    def victim(self, accounts, newcomer, now):
        allowed = (run for run in self.candidates if run.account in accounts)
        return None if newcomer else next(allowed, None)


STUBBORN = {"eviction_policy": "Stubborn", "cache_policy_module_path": __name__}


def test_a_policy_of_ones_own(start):
    world = start("full", host_tokens=240, settings=STUBBORN)
    flood(world)
    assert [world.serve(ask(81, f"flood {seed}")) for seed in (0, 7)] == [80, 0]


def test_what_the_policy_would_decline_reaches_the_tiers(start):
    world = start("full", host_tokens=240, tiers=[{}], settings=STUBBORN | {"lookup_timeout_s": 1})
    flood(world)
    assert from_tiers(world, ask(81, "flood 7")) == 80


def test_a_recorded_trace_gives_the_engines_hits_in_the_planner(start, tmp_path, capsys):
    path = tmp_path / "new folder" / "trace.jsonl"
    world = start("full", settings={"record_trace": str(path)})
    first = ask(41)
    scripts = [first, ask(20, "other"), next_turn(first), Script(first.tokens[:19], 1)]
    hits = sum(map(world.serve, scripts))
    world.shut_down()
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [row["input_length"] for row in rows] == [41, 20, 48, 19]
    assert rows[0].pop("kv_groups") == [
        {"kind": "FULL", "block_tokens": 8, "span_tokens": 0, "block_bytes": 64}
    ]
    assert (
        set(rows[0])
        == set(rows[1])
        == {
            "timestamp",
            "input_length",
            "output_length",
            "block_tokens",
            "hash_ids",
        }
    )
    capsys.readouterr()
    assert main(["plan", str(path), "--blocks", "1000", "--json"]) == 0
    tokens = sum(row["input_length"] for row in rows)
    assert json.loads(capsys.readouterr().out)[0]["hit_ratio"] == hits / tokens > 0


def test_a_trace_stops_at_its_limit_with_a_whole_line(start, tmp_path):
    path = tmp_path / "trace.jsonl"
    world = start("full", settings={"record_trace": str(path), "record_trace_max_bytes": 600})
    flood(world)
    world.shut_down()
    assert path.stat().st_size <= 600
    assert [json.loads(line)["input_length"] for line in path.read_text().splitlines()] == [81, 81]


def test_a_trace_that_cannot_be_written_stops_the_start(start, tmp_path):
    with pytest.raises(ConfigError, match="record_trace can't be written"):
        start("full", settings={"record_trace": str(tmp_path)})


def test_a_specs_own_manager_sees_each_request_end(start, mocker):
    finished = []

    class Manager(OffloadingManager):
        def request_finished(self, context):
            finished.append(context.req_id)
            super().request_finished(context)

    mocker.patch.object(SimulatedSpec, "create_manager", lambda _, *args: Manager(*args))
    world = start("full")
    assert [world.serve(ask(50)) for _ in range(2)] == [0, 48]
    assert finished == list(world.requests)
