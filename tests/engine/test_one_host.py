"""Replicas on one host share a cache in its RAM, which outlives them."""

import tempfile

import pytest

from ..recipes import recipe
from .harness import engine, prompt

pytestmark = pytest.mark.extra


def test_replicas_serve_a_chats_turns_in_turn_and_after_a_restart(models):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shared:
        config = recipe("One host", cpu_bytes_to_use="2MiB", root_dir=shared, max_bytes="32MiB")
        chat, stored = [], 0
        with engine(models / "full", config) as one, engine(models / "full", config) as other:
            for turn, llm in enumerate([one, other] * 2):
                chat += prompt(300, turn)
                cold = llm.cold(chat)
                llm.wipe_device()
                assert llm.ask(chat) == (cold, stored)
                llm.wipe_device()
                stored = (len(chat := chat + cold) - 1) // 32 * 32
        with engine(models / "full", config) as restarted:
            cold = restarted.cold(chat)
            restarted.wipe_device()
            assert restarted.ask(chat) == (cold, stored)
