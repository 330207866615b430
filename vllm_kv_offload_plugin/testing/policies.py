"""What every eviction policy must do."""

import hashlib
import random
from collections.abc import Sequence
from itertools import accumulate

import pytest

from ..cache.context import ReqContext
from ..cache.groups import Kind, KVGroup, KVLayout
from ..cache.host_cache import HostCache
from ..cache.keys import Keys
from ..cache.policies.base import Policy
from ..cache.prefixes.tree import Run
from .replay import Replay

_FRAMES = 40


def keys_of(chunks: Sequence[object]) -> Keys:
    """Each item, such as a letter, is a chunk of one token."""

    def chain(key: bytes, chunk: object) -> bytes:
        return hashlib.blake2b(key + repr(chunk).encode(), digest_size=8).digest()

    return Keys([*accumulate(chunks, chain, initial=b"")][1:])


class PolicyContract:
    """Subclass it, and set `policy_class`."""

    policy_class: type[Policy]

    def _start(self, kinds: Sequence[Kind] = (Kind.FULL,), share: int = 0) -> Replay:
        def checked_policy(capacity_chunks: int, chunk_tokens: int) -> Policy:
            policy = self.policy_class(capacity_chunks, chunk_tokens)
            choose = policy.victim

            def victim(accounts: Sequence[int], newcomer: Run | None, now: float) -> Run | None:
                allowed = [
                    run
                    for run in cache.index.root.descendants()
                    if run.resident and not (run.users or run.resident_children)
                    if run.account in accounts
                ]
                run = choose(accounts, newcomer, now)
                assert run is None or run in allowed, "the victim is no candidate of these accounts"
                assert run or newcomer or not allowed, "no victim, although there are candidates"
                return run

            policy.victim = victim  # type: ignore[method-assign]
            return policy

        layout = KVLayout(tuple(KVGroup(n, kind, 1, 3) for n, kind in enumerate(kinds)), 1)
        quotas = {"tenant": share} if share else None
        cache = HostCache(layout, [1] * len(kinds), _FRAMES, checked_policy, quotas=quotas)
        return Replay(cache)

    @staticmethod
    def _ask(replay: Replay, chunks: Sequence[object], tenant: str | None = None) -> int:
        context = ReqContext("request", prompt_tokens=len(chunks), tenant=tenant)
        return replay.serve(keys_of(chunks), context, replay.cache.now + 1)

    @pytest.mark.parametrize("share", [0, 15])
    @pytest.mark.parametrize("other", [Kind.FULL, Kind.SLIDING_WINDOW, Kind.MAMBA])
    def test_victims_are_candidates_of_the_named_accounts(self, other: Kind, share: int) -> None:
        replay, rng = self._start((Kind.FULL, other), share), random.Random(0)
        hits = 0
        for _ in range(400):
            chunks = rng.choices("ab", k=rng.randint(1, 8))
            hits += self._ask(replay, chunks, rng.choice([None, "tenant"]))
        assert hits and any(replay.cache.index.evicted_chunks)

    def test_new_prompt_gets_into_a_cache_full_of_stale_ones(self) -> None:
        replay = self._start()
        for number in range(_FRAMES):
            self._ask(replay, [number, "stale"])
        replay.cache.now += 3600
        assert max(self._ask(replay, "new") for _ in range(4)) == 3

    def test_flood_leaves_another_tenants_share_alone(self) -> None:
        replay = self._start(share=10)
        self._ask(replay, "protected", "tenant")
        for number in range(200):
            self._ask(replay, [number, "flood"])
        assert self._ask(replay, "protected", "tenant") == 9
