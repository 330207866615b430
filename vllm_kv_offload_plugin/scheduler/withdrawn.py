"""Takes blocks that were never computed out of the device's prefix cache.

vLLM caches a request's blocks when it schedules them. With priority scheduling it may then preempt
that request within the same step, and the blocks stay cached. A later hit on them reads garbage,
which we would go on to store in RAM and in every tier.
"""

from operator import add

from ..vllm.model import Model
from ..vllm.protocols import BlockPool, Request, Step


class WithdrawnSteps:
    def __init__(self, model: Model, pool: BlockPool) -> None:
        self._model = model
        self._pool = pool
        self._scheduled_to: dict[str, int] = {}

    def note_step(self, step: Step) -> None:
        scheduled, running = step.num_scheduled_tokens, step.scheduled_cached_reqs
        ends = map(add, running.num_computed_tokens, map(scheduled.__getitem__, running.req_ids))
        self._scheduled_to.update(zip(running.req_ids, ends, strict=True))
        for new in step.scheduled_new_reqs:
            self._scheduled_to[new.req_id] = new.num_computed_tokens + scheduled[new.req_id]

    def preempted(self, request: Request) -> None:
        """In time, since vLLM admits no request in a step in which it has preempted one."""
        # Drafts may have been rejected, and the last token never has KV.
        computed = min(self._scheduled_to.pop(request.request_id, 0), request.num_tokens - 1)
        for block_hash in request.block_hashes[computed // self._model.hash_tokens :]:
            for group_id in self._model.vllm_group_ids:
                while cached := self._pool.get_cached_block(block_hash, [group_id]):
                    self._pool.evict_blocks({cached[0].block_id})

    def finished(self, request: Request) -> None:
        self._scheduled_to.pop(request.request_id, None)
