from contextlib import ExitStack

import pytest

from .run import finish
from .scenario import Group, Scenario
from .world import World

_SPANS = {"window": 13, "drafter": 13, "chunked": 16}


@pytest.fixture
def start():
    """Starts simulated engines. After the test, each must drain and hold nothing."""
    worlds = []

    def start(*groups, sharing=None, **options):
        """With `sharing`, it has that engine's tiers."""
        layers = (1,) * options.get("pp", 1)
        groups = [
            Group(g, 8, span=_SPANS.get(g, 0), layers=layers) if isinstance(g, str) else g
            for g in groups
        ]
        world = World(Scenario(groups, **options))
        world.stores = sharing.stores if sharing else world.stores
        worlds.append(stack.enter_context(world.running()))
        return worlds[-1]

    with ExitStack() as stack:
        yield start
        for world in worlds:
            if not world.is_shut_down:
                finish(world)
