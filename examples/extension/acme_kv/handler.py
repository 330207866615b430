"""Copies blocks by torch's own calls. A real handler would queue them on a DMA engine."""

import time
from collections.abc import Sequence

from vllm_kv_offload_plugin import Copy, CopyResult, DevicePages, HostPool, TransferHandler


class AcmeHandler(TransferHandler):
    def __init__(self, pages: DevicePages, pool: HostPool) -> None:
        super().__init__(pages, pool)
        self._results: list[CopyResult] = []

    def load(self, job_id: int, copies: Sequence[Copy]) -> None:
        self._run(job_id, copies, to_device=True)

    def store(self, job_id: int, copies: Sequence[Copy]) -> None:
        self._run(job_id, copies, to_device=False)

    def poll(self) -> list[CopyResult]:
        results, self._results = self._results, []
        return results

    def _run(self, job_id: int, copies: Sequence[Copy], to_device: bool) -> None:
        started, problem = time.perf_counter(), None
        try:
            for copy in copies:
                self._copy(copy, to_device)
        except RuntimeError as error:  # A job that has begun is reported, not raised.
            problem = str(error)
        self._results.append(CopyResult(job_id, time.perf_counter() - started, problem))

    def _copy(self, copy: Copy, to_device: bool) -> None:
        blocks, frames = list(copy.block_ids), list(copy.frames)
        staged, offset = self.pool.frames[frames].view(len(blocks), -1), 0
        for region in self.pages.regions[copy.group]:
            columns = slice(offset, offset + region.shape[1])
            if to_device:
                region[blocks] = staged[:, columns].to(region.device)
            else:
                staged[:, columns] = region[blocks].cpu()
            offset = columns.stop
        if not to_device:
            self.pool.frames[frames] = staged.view(len(frames), -1)
