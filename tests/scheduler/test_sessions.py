"""Streaming input: vLLM drops a session's last token at each new input, and hashes it again."""

import pytest

from ..simulation.model import Script
from ..simulation.scripts import text


def wait_for_input(world, session):
    world.run_until(lambda: session.status.name == "WAITING_FOR_STREAMING_REQ")


def continue_session(world, script, more):
    """Send a second input, and return the script of the whole session."""
    kept = script.prompt_length + script.output_tokens - 1
    whole = Script(script.tokens[:kept] + more, 2)
    world.submit("session", whole, new_input=more)
    return whole


MODELS = [
    "full",
    "window",
    "mamba",
    "window full",
    "chunked full",
    "mamba full",
    "mamba window full",
]


@pytest.mark.parametrize("groups", [model.split() for model in MODELS], ids=str)
@pytest.mark.parametrize("first_length", [27, 28, 29])
def test_whole_history_reloads(start, groups, first_length):
    world = start(*groups)
    first = Script(text(first_length), 4)
    session = world.submit("session", first, new_input=first.tokens[:first_length])
    wait_for_input(world, session)
    whole = continue_session(world, first, text(45, "second"))
    wait_for_input(world, session)
    world.abort("session")
    assert world.serve(whole) == (whole.prompt_length - 1) // 8 * 8


def test_chunk_is_not_stored_under_the_key_of_a_dropped_token(start):
    world = start("full")
    first = Script(text(28), 4)  # Its last token, which has no KV, completes a block.
    session = world.submit("session", first, new_input=first.tokens[:28])
    wait_for_input(world, session)
    world.halves[0]._requests["session"].current_keys()
    whole = continue_session(world, first, text(20, "second"))
    wait_for_input(world, session)
    world.abort("session")
    assert world.serve(Script(first.tokens[:32] + text(5, "other"), 2)) == 24
    assert world.serve(whole) == 48


def test_keys_follow_when_a_preempted_session_is_hashed_again(start):
    world = start("full", drafts=1, lookahead=1)
    first = Script(text(28), 5)  # Its last token is what the fourth block's hash looks ahead to.
    session = world.submit("session", first, new_input=first.tokens[:28])
    wait_for_input(world, session)
    tracked = world.halves[0]._requests["session"]
    stale = list(tracked.current_keys())
    continue_session(world, first, text(20, "second"))
    world.run_until(lambda: session.status.name == "RUNNING")
    world.scheduler.running.remove(session)
    world.scheduler._preempt_request(session, 0.0)
    wait_for_input(world, session)
    assert list(tracked.current_keys()) == session.block_hashes
    assert session.block_hashes[3] != stale[3]
    world.abort("session")
