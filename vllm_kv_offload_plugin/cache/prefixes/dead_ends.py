"""Finds the branches that a long conversation has left far behind.

Each fork on a request's path costs it time. A chat whose template drops the model's reasoning
forks at every turn, so its path would grow without bound.
"""

from collections.abc import Iterator, Sequence

from .tree import Run

# At each end of a path: where conversations part, and where this one may yet turn back.
_FORKS_KEPT = 24
# A fork with more branches is the end of something shared.
_MOST_BRANCHES = 4


def dead_ends(path: Sequence[Run]) -> Iterator[Run]:
    """The tips of branches that were used once, and before any near the end of the leased path."""
    if len(path) <= 2 * _FORKS_KEPT + 1:
        return
    recent = min((branch.last_used for branch in _branches(path[-_FORKS_KEPT - 1 :])), default=0)
    for branch in _branches(path[_FORKS_KEPT : -_FORKS_KEPT - 1]):
        if branch.last_used < recent and branch.author == path[-1].author:
            yield [branch, *branch.descendants()][-1]


def _branches(forks: Sequence[Run]) -> list[Run]:
    return [
        child
        for run in forks
        if len(run.children) <= _MOST_BRANCHES
        for child in run.children.values()
        if child.sightings <= 1 and not (child.users or child.waiters)
    ]
