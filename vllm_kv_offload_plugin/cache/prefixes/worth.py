"""The time that a hit on a run saves, for each frame that the run takes."""

from collections.abc import Sequence

from ..groups import KVLayout
from .tree import Run


class Worth:
    def __init__(self, layout: KVLayout, chunk_frames: Sequence[int]) -> None:
        """`chunk_frames` are those of one chunk in each group."""
        self._sparse_groups = [g.index for g in layout.groups if g.is_sparse]
        self._dense_frames = sum(chunk_frames[g.index] for g in layout.groups if not g.is_sparse)
        self.depth_cost = 0.0
        """What each earlier chunk adds to the time that one takes to compute."""

    def chunk_cost(self, run: Run) -> float:
        """The mean time to compute a chunk up to its end again. A prompt's first takes 1."""
        return 1 + self.depth_cost * run.end / 2

    def of_branch(self, run: Run) -> float:
        """Of the whole unshared branch that ends in `run`: without its last point, all goes."""
        chunks, frames, cost = 0, 0, self.chunk_cost(run)
        while self._sparse_groups:
            chunks += run.resident
            frames += sum(run.groups[g].held_frames for g in self._sparse_groups if run.resident)
            parent = run.parent
            if parent is None or parent.parent is None or parent.resident_children > 1:
                return cost * chunks / max(frames + chunks * self._dense_frames, 1)
            run = parent
        return cost
