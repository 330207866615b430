"""A hybrid's resume points, when each turn drops the end of the prompt before it."""

import pytest

from vllm_kv_offload_plugin.cache.groups import Kind

from .driver import Driver


def prompt(chat, turn, dropped):
    """Twenty chunks more in each turn. The next one replaces the last `dropped`."""
    length = 20 * (turn + 1)
    return [(chat, n) for n in range(length - dropped)] + [(chat, turn, n) for n in range(dropped)]


def after_chats(count, dropped, frames=200, state_frames=4, history=1000):
    driver = Driver(frames, (Kind.FULL, Kind.MAMBA), [1, state_frames], history_chunks=history)
    for number in range(40):
        driver.ask([("filler", number, n) for n in range(20)])
    for chat in range(count):
        for turn in range(2):
            driver.ask(prompt(chat, turn, dropped))
    return driver


@pytest.mark.parametrize("dropped", [0, 1, 5])
def test_next_turn_hits_all_that_it_has_kept(dropped):
    driver = after_chats(10, dropped)
    hits = [driver.ask(prompt("new", turn, dropped)) for turn in range(4)]
    assert hits == [0, 20 - dropped, 40 - dropped, 60 - dropped]


def test_one_rewritten_turn_moves_no_point():
    driver = after_chats(1, dropped=5)
    driver.ask(prompt("new", 0, 0))
    assert driver.peek(prompt("new", 0, 0)) == 20


@pytest.mark.parametrize("history", [0, 1000])
def test_point_returns_to_the_end_when_turns_stop_dropping_it(history):
    driver = after_chats(10, dropped=5, history=history)
    for chat in range(100, 200):
        hits = [driver.ask(prompt(chat, turn, 0)) for turn in range(2)]
    assert hits == [0, 20]


def test_ram_with_room_keeps_the_end_too():
    driver = after_chats(10, dropped=5, frames=10_000)
    driver.ask(prompt("new", 0, 5))
    assert [driver.peek(prompt("new", turn, 5)) for turn in range(2)] == [20, 15]


def test_questions_on_a_shared_prefix_are_not_taken_for_turns():
    driver = after_chats(0, dropped=0)
    for question in range(30):
        driver.ask([*range(15), *((question, n) for n in range(5))])
    driver.ask(prompt("new", 0, 0))
    assert driver.peek(prompt("new", 0, 0)) == 20


def test_states_of_earlier_turns_go_before_another_chat():
    driver = after_chats(30, dropped=2, state_frames=20)
    for turn in range(3):
        driver.ask(prompt("long", turn, 2))
    for other in range(3):  # They fit only without two of the long chat's three states.
        driver.ask(prompt(f"other {other}", 0, 2))
    assert driver.peek(prompt("long", 3, 2)) == 58
