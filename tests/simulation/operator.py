"""The operator of a simulated engine, who does what `kv-offload erase` and `pins` do."""

from vllm_kv_offload_plugin import commands
from vllm_kv_offload_plugin.cache.authors import author_of, names_of
from vllm_kv_offload_plugin.storage.format.catalog import AUTHOR_IN_KEY

from .model import Script

SECRET = "0123456789abcdef"
SALTED = 1
"""The identity of the scripts that have a `cache_salt`."""
SALT = author_of(salt="salt")


def tell(world, command, script=None, **params):
    """Other requests go on meanwhile."""
    params[commands.PARAMETER] = commands.signed(command)
    name = f"operator {len(world.requests)}"
    world.submit(name, script or Script([3], 1), **params)
    world.run_until(lambda: world.requests[name].is_finished())
    return (world.replies.get(name) or {}).get(commands.PARAMETER)


def authored(store, name):
    return [key for key in store if name in names_of(key[AUTHOR_IN_KEY])]


def erase(world, name=SALT):
    """Returns the first answer, or None if a stuck write or a failed request has prevented it."""
    answers = []
    while len(answers) < 40 and all(answer and answer["writes_in_flight"] for answer in answers):
        answers.append(tell(world, commands.Erase(name, 3600)))
    is_quiet = answers[-1] and not answers[-1]["writes_in_flight"]
    for store in world.stores if is_quiet else ():
        for key in authored(store, name):
            del store[key]
    tell(world, commands.Erase(name, 0))
    return answers[0] if is_quiet else None


def check_erased(world):
    """No salted request has arrived since."""
    assert not any(authored(store, SALT) for store in world.stores), "an erased record is back"
    for half in world.halves:
        cache = half._ram._cache
        authors = [tail[0]._context.author for tail in cache.tails.ready.values()]
        assert not any(SALT in names_of(author) for author in authors), "erased KV is in RAM"
        for run in cache.index.root.descendants():
            is_held = any(any(held.states) for held in run.groups)
            assert not (is_held and SALT in names_of(run.author)), "erased KV is in RAM"
    groups = range(len(world.s.groups))
    for request in filter(lambda request: request.cache_salt, world.requests.values()):
        for own in request.block_hashes:
            cached = [world.pool.get_cached_block(own, [group]) for group in groups]
            assert not any(cached), "erased KV is on the device"
