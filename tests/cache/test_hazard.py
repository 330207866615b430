"""What the default policy learns, and what tenants and priorities change."""

import random

import pytest

from vllm_kv_offload_plugin.cache.context import ReqContext
from vllm_kv_offload_plugin.cache.groups import Kind
from vllm_kv_offload_plugin.cache.policies import POLICIES
from vllm_kv_offload_plugin.cache.policies.survival import SurvivalModel
from vllm_kv_offload_plugin.testing.policies import keys_of

from .driver import Driver
from .invariants import unresumable_runs


def chunks(name, count):
    return [(name, n) for n in range(count)]


def chats_among_one_offs(driver, requests, seed, chat_chunks=5, one_off_chunks=40):
    """Only the size of a prompt says whether it will be followed up. Returns the hits."""
    rng, chats, hits = random.Random(seed), [], 0
    for number in range(requests):
        if len(chats) > 15:
            hits += driver.ask([*chats.pop(rng.randrange(5)), "more"])
        elif rng.random() < 0.3:
            chats.append(chunks((seed, number), chat_chunks))
            driver.ask(chats[-1])
        else:
            driver.ask(chunks((seed, number), one_off_chunks))
    return hits


def test_it_learns_which_prompts_return_and_writes_less():
    hazard, lru = Driver(600, policy="hazard"), Driver(600)
    hits = [chats_among_one_offs(driver, 1500, 0) for driver in (hazard, lru)]
    assert hits[0] > 4 * max(hits[1], 200)
    assert hazard.ram.slots.stored_frames < lru.ram.slots.stored_frames / 2


def chats_with_random_pauses(driver, seed):
    """Nothing says whether a chat will go on, or when. Returns each request's hits."""
    rng, turns = random.Random(seed), []
    for chat in range(400):
        at, length = 4.0 * chat, 0
        while not length or rng.random() < 0.7:
            length += rng.choice([1, 3, 9])
            turns.append((at, chunks(chat, length)))
            at += rng.lognormvariate(3, 1.5)
    return [driver.ask(prompt, after_s=at - driver.cache.now) for at, prompt in sorted(turns)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_large_cache_that_has_nothing_to_learn_loses_no_hit_of_lru(seed):
    hazard, lru, best = (
        chats_with_random_pauses(driver, seed)
        for driver in (Driver(2000, policy="hazard"), Driver(2000), Driver(100_000))
    )
    assert sum(lru) < sum(best)
    assert hazard == lru


@pytest.mark.slow
def test_it_learns_a_fixed_pause_that_is_rare_and_far_longer_than_the_usual_one():
    driver, hits = Driver(1000, policy="hazard"), []
    for number in range(1200):
        for turn in (3, 4):
            driver.ask(chunks(("chat", number), turn), after_s=0.5)
        if number % 30 == 0:
            driver.ask(chunks(("document", number), 30), after_s=0)
            hits.append(driver.ask(chunks(("document", number - 300), 31), after_s=0))
    assert hits[-10:] == [30] * 10


@pytest.fixture
def trained():
    driver = Driver(600, policy="hazard")
    chats_among_one_offs(driver, 1000, 0)
    return driver


def test_it_declines_nothing_while_there_is_room():
    driver = Driver(100_000, policy="hazard")
    chats_among_one_offs(driver, 600, 0)
    driver.ask(chunks("one-off", 40))
    assert driver.peek(chunks("one-off", 40)) == 40


def test_a_new_prompt_gets_into_a_stale_cache(trained):
    trained.ask(chunks("new", 40), after_s=7200)
    assert trained.peek(chunks("new", 40)) == 40


def answer_a_short_prompt(driver, answer):
    """The prompt has no whole chunk, so the request's first chunks come with its answer."""
    driver.cache.now += 1
    context, _ = driver.begin([])
    driver.complete(driver.managers[0].prepare_store(keys_of(answer), range(len(answer)), context))
    driver.finish(context)


def test_the_answer_to_a_prompt_shorter_than_a_chunk_outlasts_stale_chunks():
    driver = Driver(10, policy="hazard")
    driver.ask(chunks("stale", 5))
    driver.cache.now += 7200
    answer_a_short_prompt(driver, chunks("answer", 5))
    driver.ask(chunks("next", 5))
    assert [driver.peek(chunks(name, 5)) for name in ("stale", "answer")] == [0, 5]


def test_it_learns_that_the_answers_to_short_prompts_return():
    driver, hits = Driver(600, policy="hazard"), 0
    for number in range(500):
        answer_a_short_prompt(driver, chunks(number, 5))
        driver.ask(chunks(("one-off", number), 40))
        if number >= 300:
            hits += driver.ask([*chunks(number - 30, 5), "more"])
    assert hits > 0.6 * 200 * 5


def test_it_recovers_when_the_workload_turns_round(trained):
    turned = {"chat_chunks": 20, "one_off_chunks": 5}
    chats_among_one_offs(trained, 1000, 1, **turned)
    best = chats_among_one_offs(Driver(100_000), 500, 2, **turned)
    assert chats_among_one_offs(trained, 500, 2, **turned) > 0.9 * best


@pytest.mark.parametrize("other_branch", [3, 30])
def test_a_request_that_turns_off_to_a_known_branch_reuses_only_the_stem(mocker, other_branch):
    driver, stem = Driver(100, policy="hazard"), chunks("stem", 2)
    driver.ask(stem + chunks("other", other_branch))
    for _ in range(2):  # The second makes one spell of the stem and this branch.
        driver.ask(stem + chunks("last", 6))
    closings = mocker.spy(SurvivalModel, "close")
    driver.ask(stem + chunks("other", other_branch))
    assert [call.args[3] for call in closings.call_args_list] == [2 / 8, 1]


def test_one_step_values_only_some_of_many_outdated_candidates(mocker):
    driver = Driver(3000, policy="hazard")
    for number in range(3000):
        driver.ask([number], after_s=0.001)
    values = mocker.spy(SurvivalModel, "value")
    driver.ask(chunks("evicts many", 50), after_s=7200, priority=8)
    assert driver.peek(chunks("evicts many", 50)) == 50
    assert 0 < values.call_count < 1000


@pytest.mark.parametrize("kind", [Kind.SLIDING_WINDOW, Kind.MAMBA])
def test_a_hybrid_keeps_nothing_that_cannot_resume(kind):
    driver = Driver(500, (Kind.FULL, kind), [1, 6], policy="hazard")
    assert chats_among_one_offs(driver, 600, 0) > 0
    assert not unresumable_runs(driver.cache)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_flood_leaves_another_tenants_share_alone(policy):
    driver = Driver(200, policy=policy, quotas={"quiet": 60})
    prompts = [chunks(("quiet", n), 10) for n in range(6)]
    for tokens in prompts:
        driver.ask(tokens, tenant="quiet")
    for number in range(600):
        driver.ask(chunks(number // 3, 25), tenant=f"unknown {number}")
    assert [driver.peek(tokens) for tokens in prompts] == [10] * 6


@pytest.mark.parametrize("policy", POLICIES)
def test_borrowed_room_is_given_back(policy):
    driver = Driver(200, policy=policy, quotas={"late": 100})
    for number in range(20):
        driver.ask(chunks(number % 10, 20))
    assert sum(driver.peek(chunks(number, 20)) for number in range(10)) == 200
    driver.ask(chunks("late", 100), tenant="late")
    assert driver.peek(chunks("late", 100)) == 100


@pytest.mark.parametrize("policy", POLICIES)
def test_quotas_beyond_the_cache_shrink_alike(policy):
    driver = Driver(150, policy=policy, quotas={"early": 120, "late": 80})
    driver.ask(chunks("early", 120), tenant="early")
    driver.ask(chunks("late", 60), tenant="late")
    assert [driver.peek(chunks("early", 120)), driver.peek(chunks("late", 60))] == [90, 60]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("priority", "kept"), [(0, 0), (8, 10)])
def test_a_higher_priority_stays_longer(policy, priority, kept):
    driver = Driver(40, policy=policy)
    driver.ask(chunks("first", 10), priority=priority)
    for number in range(6):
        driver.ask(chunks(number, 10))
    assert driver.peek(chunks("first", 10)) == kept


def hits_beside_a_client_that_never_returns(says_in_s):
    driver, rng, chats, hits = Driver(400, policy="hazard"), random.Random(0), [], 0
    for number in range(3000):
        driver.cache.now += 0.25
        if number % 2:
            prompt, context = chunks(("liar", number), 10), ReqContext("liar", prompt_tokens=10)
            driver.ram.touch(keys_of(prompt), context)
            if says_in_s:
                driver.ram.hints.foresee(context, says_in_s)
            driver.complete(driver.begin(prompt, context)[1])
            driver.finish(context)
        elif len(chats) > 30 and rng.random() < 0.6:
            chats.append(chat := [*chats.pop(rng.randrange(len(chats))), number])
            hits += driver.ask(chat, after_s=0) * (number > 1000)
        else:
            chats = [*chats[-40:], chunks(number, 10)]
            driver.ask(chats[-1], after_s=0)
    return hits


def test_hint_that_never_comes_true_costs_the_others_next_to_nothing():
    hits = [hits_beside_a_client_that_never_returns(says_in_s) for says_in_s in (None, 1)]
    assert hits[1] >= 0.95 * hits[0] > 0


CHANGE_AT_S = 4 * 3600


def documents_and_then_chats(driver):
    """Returns the hits in each five minutes after the change."""
    rng, prompts, hits = random.Random(0), [], [0] * 4
    for number in range(CHANGE_AT_S // 2):
        prompts.append((2.0 * number, [*chunks(rng.randrange(330), 10), ("question", number)]))
    for chat in range(150):
        at = CHANGE_AT_S + 8.0 * chat
        for turn in range(6):
            prompts.append((at, chunks(("chat", chat), 10 + 4 * turn)))
            at += 120 * rng.lognormvariate(0, 0.3)
    for at, prompt in sorted(prompts, key=lambda timed: timed[0]):
        hit = driver.ask(prompt, after_s=at - driver.cache.now)
        if 0 <= (period := int((at - CHANGE_AT_S) // 300)) < len(hits):
            hits[period] += hit
    return hits


@pytest.mark.slow
def test_it_follows_a_change_of_traffic_within_minutes():
    hazard, lru = (
        documents_and_then_chats(Driver(2500, policy=policy)) for policy in ("hazard", "lru")
    )
    first, *later = (ours / theirs for ours, theirs in zip(hazard, lru, strict=True))
    assert first >= 0.65, "it takes 16 requests to notice"
    assert min(later) >= 0.9


def test_wave_of_new_conversations_like_the_old_costs_nothing_that_was_learned(mocker):
    driver, forgotten = Driver(300, policy="hazard"), mocker.spy(SurvivalModel, "start_anew")
    for wave in range(4):
        for turn in range(5):
            for chat in range(24):
                driver.ask(chunks((wave, chat), 10 + 4 * turn))
    forgotten.assert_not_called()
