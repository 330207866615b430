"""A spec from outside the package, written against the public names only."""

from pathlib import Path

from vllm_kv_offload_plugin import CopyResult, OffloadingManager, OffloadingSpec, TransferHandler


class RowHandler(TransferHandler):
    """Copies at once, a block at a time."""

    def __init__(self, pages, pool, note):
        super().__init__(pages, pool)
        self.note = note
        self.results = []

    def _move(self, job_id, copies, to_device):
        for group, block_ids, frames in copies:
            count = self.pool.block_frames[group]
            for n, block in enumerate(block_ids):
                rows = list(frames[n * count : (n + 1) * count])
                slot, offset = self.pool.frames[rows].flatten(), 0
                for region in self.pages.regions[group]:
                    part = slot[offset : offset + region.shape[1]]
                    region[block].copy_(part) if to_device else part.copy_(region[block])
                    offset += len(part)
                self.pool.frames[rows] = slot.view(count, -1)
        self.note("load" if to_device else "store")
        self.results.append(CopyResult(job_id, 0.001))

    def load(self, job_id, copies):
        self._move(job_id, copies, to_device=True)

    def store(self, job_id, copies):
        self._move(job_id, copies, to_device=False)

    def poll(self):
        results, self.results = self.results, []
        return results


class VendorSpec(OffloadingSpec):
    def note(self, event):
        with Path(self.settings.spec_options["journal"]).open("a") as journal:
            print(event, file=journal)

    def create_handler(self, pages, pool):
        return RowHandler(pages, pool, self.note)

    def create_manager(self, group, cache):
        note = self.note

        class Manager(OffloadingManager):
            def request_finished(self, context):
                note("finished")
                super().request_finished(context)

        return Manager(group, cache)
