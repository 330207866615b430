"""A whole engine: vLLM's scheduler, aggregator and step order, and both halves of the connector."""

import pickle
import random
import threading
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from pytest import MonkeyPatch
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_hints import KvHintAction, KvHintsEnvelope
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.worker.gpu import kv_connector as runner_hooks

from vllm_kv_offload_plugin import KVOffloadConnector, commands
from vllm_kv_offload_plugin.cache.prefixes import dead_ends
from vllm_kv_offload_plugin.scheduler import requests, step_times
from vllm_kv_offload_plugin.scheduler.queue import admission
from vllm_kv_offload_plugin.storage import runner
from vllm_kv_offload_plugin.storage.format import grid, labels
from vllm_kv_offload_plugin.tiering import transit
from vllm_kv_offload_plugin.vllm import compat, peers, setup
from vllm_kv_offload_plugin.vllm.stats import Stats
from vllm_kv_offload_plugin.worker import half as worker
from vllm_kv_offload_plugin.worker import tiers as tier_worker
from vllm_kv_offload_plugin.worker.adapters import AdapterDigests

from ..subscriber import Subscriber
from . import invariants, vllm_setup
from .copies import Timeline
from .model import Device, Model, Script
from .operator import SECRET
from .scenario import LOOKUP_TIMEOUT_S, STEP_S
from .tiers import SimulatedThreads
from .weights import Adapters, Identity

_NO_GRAMMARS = SimpleNamespace(
    accept_tokens=lambda request, tokens: True,
    should_advance=lambda *args, **kwargs: False,
    trim_spec_tokens=lambda request, tokens: tokens,
)


def _fail(message, *args):
    raise AssertionError(message % args)


class Rank:
    def __init__(self, world, rank):
        s = world.s
        self.world = world
        self.stage, self.tp_rank = divmod(rank, s.tp)
        self.device = Device(s, self.stage, self.tp_rank // s.equal_ranks)
        config, _ = vllm_setup.kv_cache_config(s, world.config, self.stage)
        self.connector = KVConnectorFactory.create_connector(
            world.config, KVConnectorRole.WORKER, config
        )
        self.hooks = None
        self.inbox, self.outbox = deque(), deque()

    def execute_next(self):
        """The order of vLLM's GPU model runner. Copies go on between any two of its parts."""
        (output, work), device, hooks = self.inbox.popleft(), self.device, self.hooks
        meanwhile = self.world.meanwhile
        if hasattr(hooks, "handle_preemptions"):
            hooks.handle_preemptions(output)
            meanwhile()
        device.prepare(output, work)
        meanwhile()
        if not output.total_num_scheduled_tokens:
            result = hooks.no_forward(output)
            self.outbox.append(
                (ModelRunnerOutput([], kv_connector_output=result.kv_connector_output), None)
            )
            return
        hooks.pre_forward(output)
        meanwhile()
        device.check(work, work.state_reads)
        device.write(work)
        meanwhile()
        device.check(work, work.reads)
        device.overwrite(work.unused)
        hooks.finish_forward()
        result = ModelRunnerOutput(
            list(work.sampled), sampled_token_ids=[*map(list, work.sampled.values())]
        )
        taker = hooks.transfer_results_taker() if hasattr(hooks, "poll") else None
        result.kv_connector_output = hooks.post_forward(output.finished_req_ids)
        self.outbox.append((result, taker))

    def poll(self):
        if hasattr(self.hooks, "poll") and self.hooks.next_poll_time() is not None:
            self.world.reached["poll"] += 1
            self.hooks.poll()

    def take_output(self):
        if not self.outbox:
            self.execute_next()
        result, taker = self.outbox.popleft()
        if taker:
            taker(result)
        return result


class World:
    def __init__(self, scenario, seed=0):
        self.s = scenario
        self.rng = random.Random(seed)
        self.trainer = random.Random(f"trainer {seed}")
        self.timeline = Timeline()
        self.reached = Counter()
        self.moved_blocks = Counter()
        self.stores = [{} for _ in scenario.tiers]
        """What each tier holds."""
        self.tier_calls, self.tier_fate = [], None
        self.weights, self.adapters = 0, Adapters()
        self.fates = {kind: deque() for kind in ("load", "store", "probe", "read", "write")}
        """What becomes of the next copies, for tests that direct them."""
        self.started = self.is_shut_down = self.was_idle = False
        self.starting = threading.local()
        self.scripts, self.requests, self.hits, self.errors = {}, {}, {}, []
        self.metrics, self.replies, self.subscriber = {}, {}, Subscriber()
        self.in_flight = deque()
        self._handed_out = []
        self._waiting_since = {}

    @contextmanager
    def running(self):
        clock = SimpleNamespace(monotonic=lambda: self.timeline.now, sleep=self.timeline.pass_time)
        with ExitStack() as stack:
            for target, name, value in [
                (KVOffloadConnector, "_clock", staticmethod(clock.monotonic)),
                (KVOffloadConnector, "supports_transfer_polling", self.s.polling),
                (worker, "time", clock),
                (requests, "_warn", _fail),
                (admission, "_OWN_WAIT", 1e-6 if self.s.is_overloaded else admission._OWN_WAIT),
                (admission, "_ROUNDS_HELD", 1e9 if self.s.holds_long else admission._ROUNDS_HELD),
                (step_times, "_SMALLEST_PREFILL", 8 if self.s.is_overloaded else 32),
                (dead_ends, "_FORKS_KEPT", 1 if self.s.keeps_few_forks else dead_ends._FORKS_KEPT),
                (runner, "time", clock),
                (labels, "time", clock),
                (grid, "chunks_in", lambda *sizes: self.s.pack_chunks),
                (transit, "_SHARE", 1 / 4 if self.s.wide_transit else transit._SHARE),
                (tier_worker, "runs_apart", lambda tier: False),  # A helper has the real clock.
                (runner, "Threads", lambda name, count: SimulatedThreads(self, name)),
                (runner.TierRunner, "_yield_to_reads", lambda runner: None),
                (setup, "_find_adapters", lambda config: AdapterDigests(self.adapters, None)),
                (setup, "Identity", lambda engine, rank: Identity(self, rank)),
                (peers, "_rank_and_gather", lambda: self.starting.peers),
                (runner_hooks, "time", clock),
                (runner_hooks, "get_kv_transfer_group", lambda: self.starting.connector),
                (runner_hooks, "is_forward_context_available", lambda: True),
                (runner_hooks, "get_forward_context", lambda: None),
            ]:
                stack.enter_context(patch.object(target, name, value, create=True))
            stack.enter_context(MonkeyPatch.context()).setenv(commands.SECRET_VARIABLE, SECRET)
            self._start()
            yield self
            self.shut_down()

    def shut_down(self):
        self.is_shut_down = True
        for connector in (self.scheduler.connector, *(rank.connector for rank in self.ranks)):
            connector.shutdown()

    def _start(self):
        s = self.s
        settings = {
            "spec_name": "SimulatedSpec",
            "spec_module_path": "tests.simulation.copies",
            "spec_options": {"world": self},
            "secondary_tiers": [
                {"type": "SimulatedTier", "module_path": "tests.simulation.tiers"}
                | {"world": self, "position": position, **tier}
                for position, tier in enumerate(s.tiers)
            ],
        }
        self.config = vllm_setup.vllm_config(s, settings)
        self.ranks = [Rank(self, rank) for rank in range(s.tp * s.pp)]
        self._register_workers()
        kv_config, block_size = vllm_setup.kv_cache_config(s, self.config, None)
        self.scheduler = (AsyncScheduler if s.async_scheduling else Scheduler)(
            self.config,
            kv_config,
            _NO_GRAMMARS,
            block_size,
            kv_config.hash_block_size,
            **{"log_stats" if compat.RELEASE == "0.34" else "collect_stats": True},
        )
        self.scheduler.kv_event_publisher = self.subscriber
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self._hasher = get_request_block_hasher(kv_config.hash_block_size, sha256, s.lookahead)
        self.model = Model(
            s, self.rng, kv_config.hash_block_size, kv_config.cache_hit_alignment_tokens
        )
        self._aggregator = KVOutputAggregator.from_connector(
            self.scheduler.connector, len(self.ranks)
        )
        self._shake_hands()
        self._observe_engine()
        self.started = True

    def _register_workers(self):
        """Workers meet in a collective call here, so this alone needs a thread for each."""
        barrier, values = threading.Barrier(len(self.ranks)), [None] * len(self.ranks)

        def register(index):
            def gather(value):
                values[index] = value
                barrier.wait()
                gathered = list(values)
                barrier.wait()
                return gathered

            rank = self.ranks[index]
            self.starting.rank, self.starting.connector = index, rank.connector
            self.starting.peers = index, gather
            caches = [rank.device.kv_caches]
            if compat.RELEASE >= "0.36":
                caches = [rank.connector._kv_cache_config, *caches, None]
            rank.hooks = runner_hooks.ActiveKVConnector(self.config, *caches)

        with ThreadPoolExecutor(len(self.ranks)) as threads:
            list(threads.map(register, range(len(self.ranks))))

    def _shake_hands(self):
        handshakes = {
            (r.stage, r.tp_rank): r.connector.get_handshake_metadata() for r in self.ranks
        }
        if any(handshakes.values()):
            self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(handshakes)

    def _observe_engine(self):
        connector = self.scheduler.connector
        get_new_blocks, lookup = self.pool.get_new_blocks, connector.get_num_new_matched_tokens
        allocated = connector.update_state_after_alloc

        def note_blocks(count):
            blocks = get_new_blocks(count)
            self._handed_out += [block.block_id for block in blocks]
            return blocks

        def note_wait(request, device_tokens):
            answer = lookup(request, device_tokens)
            self._is_async = answer[1]
            hit = device_tokens + (answer[0] or 0)
            assert hit < request.num_tokens, "the last token was promised"
            has_no_deadline = (
                answer[0] is not None
                or self._awaits_partial_hit(request, device_tokens)
                or invariants.check_hold(self, request)
            )
            if has_no_deadline or self.quarantined_blocks or self._is_checking:
                self._waiting_since.pop(request, None)
            else:
                since = self._waiting_since.setdefault(request, self.timeline.now)
                waited = self.timeline.now - since
                deadline = self.s.settings.get("lookup_timeout_s", LOOKUP_TIMEOUT_S)
                assert self.s.multi or waited <= deadline, "deferred past the deadline"
            return answer

        def note_hit(request, blocks, tokens):
            self.hits[request] = self.hits.get(request, 0) + tokens
            if tokens and self._is_async:  # vLLM leaves these as they are for the load.
                own = {block.block_id for table in blocks.blocks for block in table}
                self._handed_out = [block for block in self._handed_out if block not in own]
            allocated(request, blocks, tokens)

        self.pool.get_new_blocks = note_blocks
        connector.get_num_new_matched_tokens = note_wait
        connector.update_state_after_alloc = note_hit

    def _awaits_partial_hit(self, request, device_tokens):
        return any(
            guard.must_wait(half._requests[request.request_id], device_tokens)
            for half in self.halves
            if (guard := half._waiting._partial)
        )

    @property
    def _is_checking(self):
        """A check of the weights or an adapter precedes the lookup, and has its own deadline."""
        checks = [half._fingerprints for half in self.halves]
        asked = [job for each in checks for job in each._adapters._asked.values()]
        return any(c._awaited or c._is_empty for c in checks) or not all(j.is_done for j in asked)

    @property
    def halves(self):
        """The scheduler half of each of our connectors."""
        connector = self.scheduler.connector
        return [
            c._scheduler for c in getattr(connector, "_connectors", [connector]) if c._scheduler
        ]

    def fate(self, direction, rank):
        if self.fates[direction]:
            return self.fates[direction].popleft()
        for fate in ("fail", "refuse", "late", "never"):
            # Loads are far fewer than stores.
            rate = self.s.rates.get(fate, 0) * (2 if direction in ("load", "read") else 0.5)
            if self.rng.random() < rate / len(self.ranks):
                self.reached[f"{direction} {fate}"] += 1
                return fate
        return None

    def meanwhile(self):
        self.timeline.pass_time(self.rng.random() * STEP_S / (2 * len(self.ranks)))

    def submit(
        self,
        request_id,
        script,
        urgency=0,
        images=None,
        hints=(),
        lease=None,
        new_input=None,
        session_id=None,
        **params,
    ):
        """With `new_input`, it is a streaming session, and `script` is all of it so far."""
        lease = lease or {"lease_id": "session"}
        actions = [KvHintAction(str(n), hint, "1", lease) for n, hint in enumerate(hints)]
        sampling = SamplingParams(
            max_tokens=script.output_tokens,
            ignore_eos=True,
            extra_args={"kv_transfer_params": params} if params else None,
        )
        request = Request(
            request_id,
            new_input or script.tokens[: script.prompt_length],
            sampling,
            None,
            arrival_time=self.timeline.now,
            priority=urgency,
            mm_features=images,
            kv_hints=KvHintsEnvelope("0.1", request_id, actions) if hints else None,
            session_id=session_id,
            block_hasher=self._hasher,
            resumable=new_input is not None,
            cache_salt="salt" if script.identity == 1 else None,
            lora_request=LoRARequest("lora", script.identity, f"/{script.identity}")
            if script.identity > 1
            else None,
        )
        self.scripts[request_id], self.requests[request_id] = script, request
        self.scheduler.add_request(request)
        return request

    def abort(self, request_id):
        self.scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)

    @property
    def has_work(self):
        return self.scheduler.has_requests() or bool(self.in_flight)

    def step(self, force=False):
        """One turn of vLLM's engine loop, which keeps several steps in flight where it can."""
        scheduled = (
            force or getattr(self.scheduler, "should_schedule", self.scheduler.has_requests)()
        )
        if scheduled:
            self._dispatch(self.scheduler.schedule())
        for rank in self.ranks:
            while rank.inbox and self.rng.random() < 0.5:
                rank.execute_next()
            self.meanwhile()
            rank.poll()
        full = len(self.in_flight) >= self.config.max_concurrent_batches
        if self.in_flight and (full or not scheduled):
            self._collect()
        self.timeline.pass_time(STEP_S / 4)
        invariants.check_step(self)

    def _dispatch(self, output):
        work = self.model.plan(output, self.scripts, self._handed_out, self.weights, self.adapters)
        self._handed_out = []
        if self.rng.random() < 0.3:
            work.unused = [
                block.block_id
                for block in self.pool.blocks[1:]
                if not (
                    block.ref_cnt or block.block_hash or block.block_id in self.pool._reuse_watchers
                )
            ]
        # As between processes: workers must not see later changes to what they were sent.
        output.kv_connector_metadata = pickle.loads(pickle.dumps(output.kv_connector_metadata))
        self.was_idle = not output.total_num_scheduled_tokens
        self.reached["preemption"] += len(output.preempted_req_ids or ())
        self.reached["copy-on-write"] += bool(output.kv_cache_block_copies)
        self.in_flight.append(output)
        for rank in self.ranks:
            rank.inbox.append((output, work))

    def _collect(self):
        output = self.in_flight.popleft()
        result = self._aggregator.aggregate([rank.take_output() for rank in self.ranks])
        by_client = self.scheduler.update_from_output(output, result)
        for outputs in by_client.values():
            stats = outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats
            if stats and not self.s.multi:
                self.metrics = Stats(self.metrics).aggregate(Stats(stats)).data
        replies = [reply for outputs in by_client.values() for reply in outputs.outputs]
        self.replies |= {reply.request_id: reply.kv_transfer_params for reply in replies}
        self.errors += [r.request_id for r in replies if str(r.finish_reason) == "error"]
        if self.s.drafts and not self.s.async_scheduling:
            ids = [reply.request_id for reply in replies if reply.new_token_ids]
            ids = [i for i in ids if self.requests[i].status == RequestStatus.RUNNING]
            drafts = [[0] * self.rng.randint(1, self.s.drafts) for _ in ids]
            self.scheduler.update_draft_token_ids(DraftTokenIds(ids, drafts))

    def run_until(self, condition, bound=3000):
        for _ in range(bound):
            if condition():
                return
            self.step()
        raise AssertionError(f"hung: nothing came of {bound} steps")

    def drain(self):
        self.run_until(lambda: not self.has_work)

    def serve(self, script, **params):
        """Run one request on a wiped device, and return the tokens that were loaded for it."""
        self.drain()
        assert self.reset()
        request = self.submit(f"alone {len(self.requests)}", script, **params)
        self.drain()
        assert request.num_output_tokens == script.output_tokens
        return self.hits[request]

    def reset_and_check(self):
        """A plain reset, after which the next lookup need not wait for the weights' check."""
        self.serve(Script([3], 1))

    def total(self, metric):
        return self.metrics.get(f"vllm:kv_offload_{metric}", 0)

    def generate(self):
        """Step as an in-process engine does: only while a request is unfinished."""
        self.run_until(lambda: not self.scheduler.has_unfinished_requests())

    def reset(self, connector=False, running=False, new_weights=None):
        """Returns whether it succeeded. Unless told, new weights come with a full reset."""
        is_idle = not self.scheduler.requests and not self.scheduler.deferred_frees
        try:
            success = self.scheduler.reset_prefix_cache(running, connector)
        except RuntimeError:
            self.reached["reset raised"] += 1
            return False
        assert success or not is_idle or self.quarantined_blocks, "an idle engine could not reset"
        if success:
            for rank in self.ranks:
                while rank.inbox:
                    rank.execute_next()
                rank.device.overwrite()
            self.weights += connector if new_weights is None else new_weights
        return success

    @property
    def quarantined_blocks(self):
        return self.halves[0]._blocks.quarantined_blocks if self.halves else 0

    def sleep_and_wake(self, mode="abort", reset_connector=True, new_weights=None):
        if mode == "abort":
            self.abort(None)
        self.scheduler.set_pause_state(PauseState.PAUSED_NEW)
        drains = self.s.served or not reset_connector
        if drains:
            self.drain()
        if self.reset(reset_connector, running=True, new_weights=False):
            self.reached["sleep"] += 1
            for rank in self.ranks:
                rank.connector.unregister_kv_caches()
                rank.device.mapped = False
            self.timeline.pass_time(10 * STEP_S)
            # As in training, they change after the reset.
            self.weights += reset_connector if new_weights is None else new_weights
            for rank in self.ranks:
                rank.device.mapped = True
                rank.device.overwrite()
                rank.connector.restore_kv_caches()
            self._shake_hands()
        else:
            assert not drains or self.quarantined_blocks, "a drained engine could not sleep"
        self.scheduler.set_pause_state(PauseState.UNPAUSED)
