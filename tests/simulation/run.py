"""One seed: draws a scenario and its events, runs them, and checks the end."""

import math
import random

from vllm.v1.request import RequestStatus

from vllm_kv_offload_plugin import commands
from vllm_kv_offload_plugin.scheduler.phases import Phase
from vllm_kv_offload_plugin.vllm import compat

from ..cache.invariants import unresumable_runs
from . import invariants, operator, probes
from .copies import NEVER
from .model import Script
from .reference import Reference
from .regressions import FIRST_DRAWS_ONLY
from .scenario import (
    MAX_MODEL_LEN,
    STEP_S,
    draw,
    draw_admission,
    draw_loads,
    draw_packs,
    draw_policy,
    draw_spills,
    draw_tails,
    draw_tiers,
)
from .tiers import damage
from .world import World

_LONGEST = MAX_MODEL_LEN - 12
_ADAPTERS = (2, 3)
_HINTS = [{}, {"finished": True}, *({"returns_in_s": n * STEP_S} for n in (5, 20, 300))]


def scenario_of(seed, rng):
    scenario = draw(rng)
    draw_tiers(random.Random(f"tiers {seed}"), scenario)
    draw_policy(random.Random(f"policy {seed}"), scenario)
    if seed not in FIRST_DRAWS_ONLY:
        draw_loads(random.Random(f"loads {seed}"), scenario)
        draw_spills(random.Random(f"spills {seed}"), scenario)
        draw_admission(random.Random(f"admission {seed}"), scenario)
        draw_tails(random.Random(f"tails {seed}"), scenario)
        draw_packs(random.Random(f"packs {seed}"), scenario)
        scenario.wide_transit = random.Random(f"transit {seed}").random() < 0.5
        scenario.keeps_few_forks = not scenario.calm and bool(seed % 2)
        scenario.hints = random.Random(f"hints {seed}").random() < 0.3
    if all(group.kind == "mamba" for group in scenario.groups) and scenario.checkpoints:
        # With this many steps in flight, vLLM itself would preempt a lone request for ever.
        scenario.device_blocks += 2 * (scenario.pp > 1 and scenario.async_scheduling)
    if random.Random(f"events {seed}").random() < 0.2:
        scenario.events = True
        scenario.settings["self_describing_kv_events"] = bool(seed % 2)
        for tier in scenario.tiers:
            tier["enable_kv_events"] = True
    return scenario


def run_seed(seed):
    """Returns how often each rare path was reached."""
    rng = random.Random(seed)
    world = World(scenario_of(seed, rng), seed)
    with world.running(), probes.counting(world.reached):
        (_run_calm if world.s.calm else _run_troubled)(world, rng)
        finish(world)
        if not world.s.calm:
            for _ in range(1 + bool(world.s.tiers)):
                _read_back(world, rng)
            if world.trainer.random() < 0.25:
                _run_training(world, world.trainer)
            if (rng := random.Random(f"operator {seed}")).random() < 0.15 and not world.s.multi:
                _run_operator(world, rng)
    assert not world.reached["unloadable hit"], "a promised hit could not be loaded"
    world.reached["rejected draft"] += world.model.rejected_drafts
    world.reached["tokens loaded"] += sum(world.hits.values())
    return +world.reached


def finish(world):
    world.drain()
    for half in world.halves:
        world.reached["prefix retained"] += half._ram.hints.frames
        half._ram.hints.release_all()
        half._ram.pins.hold({}, 0)
        half._operator._pinner.due_at = math.inf
        half._waiting.tiers._returns.clear()
    invariants.check_drained(world)
    stuck = world.reached["load never"] + world.reached["load late"]
    assert stuck or not world.errors, "a cache fault failed a request"
    world.reached["request starved by quarantine"] += len(world.errors)
    world.errors.clear()
    world.timeline.pass_time(NEVER)
    rates, world.s.rates = world.s.rates, {}  # This step may start a job of its own.
    world.step(force=True)
    world.drain()
    world.s.rates = rates
    invariants.check_empty(world)


def _read_back(world, rng):
    """Load what the run left in RAM, so that a bad store shows even if nobody asked for it."""
    from_tiers = bool(world.s.tiers) and rng.random() < 0.7
    if not from_tiers:
        world.s.rates = {}
    assert world.reset(connector=from_tiers, new_weights=False)
    for number, script in enumerate(list(world.scripts.values())):
        said = script.tokens[: script.prompt_length + rng.choice([0, script.output_tokens])]
        world.submit(f"again {number}", Script(said, 1, script.identity), max_offload_tokens=0)
    world.run_until(lambda: _abort_impatient(world) or not world.has_work)
    finish(world)


def _abort_impatient(world):
    """Holds are too rare and short for the random aborts."""
    for request in list(world.scheduler.requests.values()) if world.s.is_overloaded else ():
        is_impatient = request.num_prompt_tokens % 5 == 0 and not request.is_finished()
        if is_impatient and state_of(world, request) == "held":
            world.reached["abort while held"] += 1
            world.abort(request.request_id)


def _run_training(world, rng):
    """Rounds of the same prompts, each cut short by an update while its KV is still moving."""
    scripts = rng.sample(list(world.scripts.values()), min(len(world.scripts), 2))
    for turn in range(3):
        for script, identity in zip(scripts, (_ADAPTERS[0], 0), strict=False):
            prompt = script.tokens[: script.prompt_length]
            world.submit(f"round {turn} {identity}", Script(prompt, 2, identity))
        for _ in range(rng.randint(5, 30)):
            world.step(force=True)
        if world.reset(running=True, new_weights=False):
            _train(world)
    finish(world)


def _run_operator(world, rng):
    """Pins a prompt, and erases a salt while that one's KV is still moving."""
    for half in world.halves:  # As if it had been set from the start.
        half._operator._pinner._most_bytes = half._settings.cpu_bytes_to_use // 4
    scripts = rng.sample(list(world.scripts.values()), min(len(world.scripts), 4))
    prompts = [script.tokens[: script.prompt_length] for script in scripts]
    operator.tell(world, commands.Pin("pin"), Script(prompts[0], 1, rng.randrange(2)))
    for number, prompt in enumerate(prompts * 2):
        identity = operator.SALTED * (number % 3 > 0)
        world.submit(f"operated {number}", Script(prompt, rng.choice([1, 9]), identity))
        for _ in range(rng.randint(0, 6)):
            world.step(force=True)
    if answer := operator.erase(world):
        world.reached["erasure with a write in flight"] += answer["writes_in_flight"]
    operator.tell(world, commands.Unpin("pin"))
    finish(world)
    if answer:
        operator.check_erased(world)


def _next_script(rng, earlier):
    def text(length):
        return [rng.randrange(3, 1000) for _ in range(length)]

    kind = rng.choice(["fork", "fork", "repeat", "turn", "turn", "new"]) if earlier else "new"
    prompt, identity = text(rng.randint(1, 70)), 0
    if kind != "new":
        base = rng.choice(earlier)
        identity = base.identity if rng.random() < 0.9 else rng.randrange(4)
        keep = {
            "fork": rng.randint(1, base.prompt_length),
            "repeat": base.prompt_length,
            "turn": base.prompt_length + base.output_tokens,
        }[kind]
        prompt = base.tokens[:keep] + ([] if kind == "repeat" else text(rng.randint(1, 20)))
    elif prompt[0] % 4 == 0:
        identity = _ADAPTERS[len(prompt) % 2]
    prompt = prompt[: _LONGEST - 1]
    output_tokens = min(rng.choice([1, 2, 5, 9, 17, 30]), _LONGEST - len(prompt))
    earlier.append(Script(prompt, output_tokens, identity, flavour=rng.choice([0, 0, 1])))
    return earlier[-1]


def _run_calm(world, rng):
    s, scripts = world.s, []
    # Drafts can jump past the moment at which the device has an answer's last window or state.
    sparse = s.has("window") or s.has("chunked") or s.has("mamba")
    exact = not (sparse and s.drafts)
    reference = Reference(s, keeps_answers=exact, sees_forks=not s.tiers)
    # A prompt that fills its last chunk may reach a tier with the window or state at its very end.
    lucky = Reference(s, exact, sees_forks=not s.tiers, keeps_prompt_ends=bool(s.tiers))
    for _ in range(s.requests):
        script = _next_script(rng, scripts)
        if s.tiers:  # The tier alone must give the same hits.
            assert world.reset(connector=True, new_weights=False)
        hit, expected = world.serve(script), reference.hit(script)
        hit -= hit % s.chunk if world.halves[0]._movers.loads.tails else 0
        if compat.RELEASE != "0.34" or not s.has("mamba"):
            assert hit >= expected, f"hit {hit}, not {expected}"
            may_be_longer = s.match_unit or not exact
            assert hit <= lucky.hit(script) or may_be_longer, f"hit {hit}, not {expected}"
        reference.record(script)
        lucky.record(script)
        world.reached["hit equal to the reference's"] += hit == expected > 0
    assert not unresumable_runs(world.halves[0]._ram._cache)


def _run_troubled(world, rng):
    s, scripts = world.s, []
    arrival_rate = rng.choice([0.1, 0.3, 0.9])
    for _ in range(3000):
        while len(scripts) < s.requests and rng.random() < arrival_rate:
            _submit(world, rng, _next_script(rng, scripts), len(scripts))
        if len(scripts) == s.requests and not world.scheduler.has_unfinished_requests():
            return
        if s.served or world.scheduler.has_unfinished_requests():
            world.step()
        else:
            world.timeline.pass_time(STEP_S)
        _disturb(world, rng)
    raise AssertionError("hung: requests are still unfinished")


def _submit(world, rng, script, number):
    busy = {*world.scheduler.requests}.union(*(o.num_scheduled_tokens for o in world.in_flight))
    retired = [request_id for request_id in world.requests if request_id not in busy]
    request_id = str(number)
    if retired and rng.random() < 0.3:
        request_id = rng.choice(retired)
        world.reached["request id reused"] += 1
    params = {}
    if rng.random() < 0.1:
        params[rng.choice(["max_load_tokens", "max_offload_tokens"])] = rng.randrange(50)
    if "tenant_quotas" in world.s.settings:
        params |= {"tenant": "abc"[script.tokens[-1] % 3], "priority": script.tokens[-2] % 5 - 2}
        params["hints"] = [("cpu.retain", "cpu.release", "other")[script.tokens[-3] % 3]]
    if world.s.hints:
        params |= _HINTS[script.tokens[-4] % len(_HINTS)]
    world.submit(request_id, script, urgency=rng.randrange(3), **params)


def _disturb(world, rng):
    rates = world.s.rates
    live = [r for r in world.scheduler.requests.values() if not r.is_finished()]
    if live and rng.random() < rates.get("abort", 0):
        by_state = {state_of(world, request): request for request in live}
        state = rng.choice(sorted(by_state))
        world.reached[f"abort while {state}"] += 1
        world.abort(by_state[state].request_id)
    _abort_impatient(world)
    if world.s.tiers and rng.random() < rates.get("damage", 0):
        damage(rng, rng.choice(world.stores))
    if world.s.tiers and not live and rng.random() < rates.get("empty RAM", 0):
        world.reset(connector=True, new_weights=False)
    # Idle engines get reset more often, as in a reinforcement-learning loop.
    if rng.random() < rates.get("reset", 0) * (1 if live else 8):
        success = world.reset(rng.random() < 0.4, running=rng.random() < 0.3, new_weights=False)
        world.reached["reset with a copy in flight"] += success and world.halves[0].is_busy
        if success:
            _train(world)
    if rng.random() < rates.get("sleep", 0) * (1 if live else 8):
        mode = rng.choice(["abort", "wait"]) if world.s.served else "abort"
        world.sleep_and_wake(mode, rng.random() < 0.6, new_weights=world.trainer.random() < 0.6)


def _train(world):
    """After any reset. Steps may pass before the update, as long as no request is looked up."""
    trainer = world.trainer
    if not world.scheduler.has_unfinished_requests():
        for _ in range(trainer.choice([0, 0, 2])):
            world.step(force=True)
    if trainer.random() < 0.5:
        world.weights += 1
        world.reached["new weights with a copy in flight"] += world.halves[0].is_busy
    for number in _ADAPTERS:
        if trainer.random() < 0.7:
            world.adapters.retrain(number, in_place=trainer.random() < 0.3)


def state_of(world, request):
    half = world.halves[0]
    tracked = half._requests[request.request_id]
    if request.status == RequestStatus.RUNNING:
        storing = any(source.owner is tracked.context for source in half._blocks._pinned)
        return "storing" if storing else "running"
    if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
        return "loading"
    if tracked.phase is Phase.HELD:
        return "held"
    if (lookup := half._waiting.lookups._latest.get(tracked)) and lookup.deferred_since is not None:
        return "deferred"
    return "preempted" if request.status == RequestStatus.PREEMPTED else "queued"
