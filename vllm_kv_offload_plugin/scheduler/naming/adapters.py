"""Learns from the workers what each LoRA adapter holds. vLLM knows only its name and path."""

import hashlib
from collections.abc import Callable, Mapping, Sequence

from ...jobs import Job, JobTable
from ...logs import ThrottledWarning
from ...messages import Check, CheckAdapter
from ...vllm.protocols import Lora
from ..requests import Tracked

_warn = ThrottledWarning()


class AdapterContents:
    def __init__(
        self,
        jobs: JobTable,
        checks: list[Check],
        requests: Mapping[str, Tracked],
        device_caches: bool,
    ) -> None:
        self._jobs, self._checks, self._live = jobs, checks, requests
        self._device_caches = device_caches
        self._asked: dict[tuple[int, str, str], _AdapterJob] = {}
        self._named_ids: set[int] = set()
        self._on_device: dict[tuple[str, str], bytes | None] = {}
        """The content for which vLLM's cache has KV under each name. None if it may be several."""

    def ask_again(self) -> None:
        self._asked.clear()

    def device_was_reset(self) -> None:
        self.ask_again()
        self._named_ids.clear()
        self._on_device.clear()

    def have_named(self, ids: Sequence[int]) -> bool:
        return not self._named_ids.isdisjoint(ids)

    def name_if_known(self, tracked: Tracked) -> None:
        """So that its prefetch can start while it queues."""
        lora = _lora_of(tracked)
        job = self._asked.get((lora.lora_int_id, lora.lora_name, lora.lora_path))
        if job and job.content and not lora.load_inplace:
            tracked.name_adapter(job.content)

    def must_wait(
        self, tracked: Tracked, now: float, timeout_s: float, requeue: Callable[[Tracked], None]
    ) -> bool:
        lora, content = _lora_of(tracked), None
        if not lora.load_inplace:  # With that, vLLM reads the files anew in every step.
            key = lora.lora_int_id, lora.lora_name, lora.lora_path
            if (job := self._asked.get(key)) is None:
                job = self._asked[key] = _AdapterJob(now + timeout_s)
                self._checks.append(CheckAdapter(self._jobs.add(job.finish), lora))
            if not job.is_done and now < job.deadline:
                return True
            content = job.content
            self._named_ids.add(lora.lora_int_id)
        if tracked.name_adapter(self._unless_ambiguous(lora, content)):
            requeue(tracked)
        return False

    def _unless_ambiguous(self, lora: Lora, content: bytes | None) -> bytes | None:
        """A request may hit on the device on another content's KV, and must not pass that on."""
        name = lora.lora_name, lora.lora_path
        if not self._device_caches or self._on_device.setdefault(name, content) == content:
            return content
        if self._on_device[name] is not None:
            self._on_device[name] = None
            _warn(
                "The LoRA %r may have new content, while vLLM's prefix cache has KV of the old. "
                "It is not offloaded until that cache is reset.",
                lora.lora_name,
            )
            for other in self._live.values():
                if (own := other.request.lora_request) and (own.lora_name, own.lora_path) == name:
                    other.max_offload_tokens = 0
        return None


def _lora_of(tracked: Tracked) -> Lora:
    assert tracked.request.lora_request is not None
    return tracked.request.lora_request


class _AdapterJob:
    def __init__(self, deadline: float) -> None:
        self.deadline, self.is_done = deadline, False
        self.content: bytes | None = None

    def finish(self, job: Job) -> None:
        self.is_done = True
        if job.success:
            # Ranks mostly hold the whole adapter, so a set makes its name the same at any TP size.
            found = {report.detail or b"" for report in job.reports}
            self.content = hashlib.sha256(b"".join(sorted(found))).digest()
