"""Runs one replica's shards in turn, each on its own state of the module.

Shards run one after another on the calling thread. If the first reaches a collective, all of them must get there before
any goes on. The others then start on threads of their own, and pass a baton, so that only one runs at any time.
"""

import contextvars
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from torchrelay import _os
from torchrelay._errors import TorchrelayError
from torchrelay._job import replica
from torchrelay._torch import devices, private, rng
from torchrelay.parallel.comm.lockstep import Link, mismatch
from torchrelay.parallel.context import Gathered, RunningShard, current, no_grad_no_inference
from torchrelay.parallel.replica import modes, stand_ins
from torchrelay.parallel.replica.graph import ReplicaGraph
from torchrelay.parallel.state.isolation import State
from torchrelay.parallel.turns import interruptible

_MOST_IDLE_THREADS = 64
_NOTHING = torch.empty(0, device="cpu")


class _Request(NamedTuple):
    place: str
    tensor: Tensor | None
    note: Any

    def describe(self, other: "_Request") -> str:
        return self.place if self.place != other.place else f"{self.place} with {self.form}"

    @property
    def form(self) -> Any:
        return None if self.tensor is None else (tuple(self.tensor.shape), self.tensor.dtype)


_END = _Request("the end of its pass", None, None)


class _Abandoned(BaseException):
    """Unwinds a suspended shard, when another has failed."""


@dataclass(eq=False)
class ShardJob:
    """One shard's work in one pass."""

    index: int
    rows: int
    work: Callable[["ShardJob"], None]
    make_state: Callable[[], State] | None  # None: it runs on the module's real state, and so its writes stay.
    keeps_state: bool = False  # The work sets this, to have `state` afterwards.
    state: State | None = None
    generators: rng.States | None = None  # while it is suspended
    thread: "_Thread | None" = None


class _Thread:
    """Runs a function between the calls of `resume`, and is suspended otherwise.

    The threads behind it are used again, since cuDNN keeps its plans for each thread, and never frees them.
    """

    _idle: ClassVar[list[SimpleQueue[Any]]] = []

    def __init__(self, function: Callable[[], None]) -> None:
        self._answers: SimpleQueue[Gathered | None] = SimpleQueue()
        self._requests: SimpleQueue[_Request | BaseException] = SimpleQueue()
        self._function: Callable[..., None] = partial(contextvars.copy_context().run, function)
        self._tasks = self._idle.pop() if self._idle else self._start()
        self._is_running = threading.Lock()

    def resume(self, answer: Gathered | None) -> _Request:
        """Let it run up to its next collective, or its end."""
        if answer is None:
            self._tasks.put(self)
        else:
            self._answers.put(answer)
        if isinstance(request := self._requests.get(), BaseException):
            raise request
        return request

    def suspend(self, request: _Request) -> Gathered:
        self._requests.put(request)
        if (answer := self._answers.get()) is None:
            self._answers.put(None)  # in case the user's code catches everything
            raise _Abandoned
        return answer

    def close(self) -> None:
        """Unwind the function if it is suspended, and see to it that it never starts if it has not."""
        self._answers.put(None)
        self._is_running.acquire()
        self._idle.append(self._tasks) if len(self._idle) < _MOST_IDLE_THREADS else self._tasks.put(None)

    def _run(self) -> None:
        if self._is_running.acquire(blocking=False):
            try:
                self._function()
                self._requests.put(_END)
            except BaseException as error:
                self._requests.put(error)
            finally:
                del self._function
                self._is_running.release()

    @staticmethod
    def _start() -> SimpleQueue[Any]:
        def serve() -> None:
            while task := tasks.get():
                task._run()
                del task

        tasks: SimpleQueue[Any] = SimpleQueue()
        try:
            threading.Thread(target=serve, name="torchrelay-shard", daemon=True).start()
        except RuntimeError as error:
            raise TorchrelayError(
                "Micro-batches that wait for each other, as in batch norm, take a thread each, and the system allows "
                "no more. Raise micro_batch_size."
            ) from error
        return tasks


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Thread._idle.clear)


class Scheduler:
    """`end_round` is called between the rounds, on every replica alike, even one that has no shard in the last."""

    def __init__(
        self,
        link: Link,
        graph: ReplicaGraph,
        end_round: Callable[[], Any],
        before_collective: Callable[[RunningShard, str], None] = lambda shard, place: None,
    ) -> None:
        self._before_collective = before_collective
        self._link = link
        self._graph = graph
        self._depth = graph.call.depth
        self._end_round = end_round
        self._jobs: list[ShardJob] = []
        self._real = self._in_force = ShardJob(-1, 0, print, None)
        self._answer: Gathered | None = None
        self._failure: Exception | None = None
        self._adopt_settings = modes.thread_settings(link.transport.device) if self._depth > 1 else None

    def run(self, jobs: list[ShardJob]) -> None:
        self._jobs = jobs
        transport, patch = self._link.transport, stand_ins.for_a_pass(sync_batch_norm=self._graph.call.sync_batch_norm)
        with devices.selected(transport.device), rng.preserved() if transport.is_caller else nullcontext(), patch:
            try:
                later = {round_.start for round_ in self._graph.call.rounds[1:]}
                for job in jobs:
                    if later and job.index >= min(later):
                        later.remove(min(later))
                        self._end_round()
                    self._finish(job)
                if later:
                    self._end_round()
            finally:
                for job in jobs:
                    if job.thread is not None:
                        self._put_in_force(job)
                        job.thread.close()
                self._put_in_force(self._real)
                self._jobs = []
                if self._answer is not None and transport.device.type == "cpu":
                    _os.keep_freed_memory()

    @contextmanager
    def running(self, job: ShardJob, *, in_backward: bool = False) -> Iterator[RunningShard]:
        """Around the user's code. Autograd stays on this thread, where it would otherwise use one for each GPU."""
        call, gather = self._graph.call, partial(self._all_gather, job)
        is_probe, names = call.probe is not None, self._graph.layer_names
        running = RunningShard(job.index, job.rows, names, gather, is_probe, call.may_communicate, 0, in_backward)
        running.moves_statistics = job is self._jobs[0] or not self._graph.shares_state
        try:
            current.shard, replica.rows = running, job.rows
            torch.clear_autocast_cache()  # Another shard's cast of a weight would tie the two graphs together.
            with torch.autograd.set_multithreading_enabled(False):
                yield running
        finally:
            current.shard = replica.rows = None
            torch.clear_autocast_cache()

    def _finish(self, job: ShardJob) -> None:
        if job.thread is None:
            self._put_in_force(job)
            job.work(job)
        elif (request := self._resume(job)) is not _END:
            raise mismatch(f"shard {self._jobs[0].index}", _END.place, f"shard {job.index}", request.place)
        if self._failure is not None:  # The user's code has swallowed it.
            raise self._failure
        thread, job.thread = job.thread, None
        if thread is not None:
            thread.close()
        self._put_in_force(self._real)
        if not job.keeps_state:
            job.state = None

    def _all_gather(self, job: ShardJob, place: str, tensor: Tensor | None, note: Any) -> Gathered:
        request = _Request(place, None if tensor is None else tensor.detach(), note)
        shard = current.shard
        assert shard is not None
        try:
            self._before_collective(shard, place)
            current.shard = None
            with interruptible(False):
                return self._lead(job, request) if job.thread is None else job.thread.suspend(request)
        except Exception as error:
            self._failure = self._failure or error
            raise
        finally:
            current.shard, replica.rows = shard, job.rows
            torch.clear_autocast_cache()

    def _lead(self, job: ShardJob, request: _Request) -> Gathered:
        """On the calling thread: bring the other shards to the same collective, and carry it out."""
        if self._failure is not None:
            raise self._failure
        if job is not self._jobs[0]:
            raise mismatch(f"shard {self._jobs[0].index}", _END.place, f"shard {job.index}", request.place)
        if self._depth == 1:
            return self._gather([request])
        if self._answer is None and self._link.transport.device.type == "cpu":
            _os.keep_freed_memory(parts=len(self._jobs))
        requests = [request]
        with no_grad_no_inference(), private.dispatch_modes_paused():
            generators = rng.get_states(inside_streams=True)
            try:
                for other in self._jobs[1:]:
                    requests.append(theirs := self._resume(other))
                    if (theirs.place, theirs.form) != (request.place, request.form):
                        places = request.describe(theirs), theirs.describe(request)
                        raise mismatch(f"shard {job.index}", places[0], f"shard {other.index}", places[1])
                self._answer = self._gather(requests)
            finally:
                self._put_in_force(job)
                rng.set_states(generators)
        return self._answer

    def _gather(self, requests: list[_Request]) -> Gathered:
        place, tensor, _ = requests[0]
        own_notes = [(job.index, request.note) for job, request in zip(self._jobs, requests, strict=True)]
        if tensor is None:
            stack, everyones = _NOTHING, self._link.share(place, own_notes)
        elif self._depth == 1:
            stack, everyones = self._link.all_gather(place, tensor, own_notes)
        else:
            own = [request.tensor for request in requests] + [tensor] * (self._depth - len(requests))
            stack, everyones = self._link.all_gather(place, torch.stack(own), own_notes)  # type: ignore[arg-type]
            stack = stack.flatten(0, 1)
        _, rows, notes = zip(
            *sorted(
                (index, rank * self._depth + turn, note)
                for rank, theirs in enumerate(everyones)
                for turn, (index, note) in enumerate(theirs or ())
            ),
            strict=True,
        )
        if tensor is not None:  # Indexing by a list would copy that to the device, and wait for it.
            is_in_order = rows == tuple(range(len(rows)))
            stack = stack[: len(rows)] if is_in_order else torch.stack([stack[row] for row in rows])
        return Gathered(stack, list(notes))

    def _resume(self, job: ShardJob) -> _Request:
        self._put_in_force(job)
        if job.thread is None:
            job.thread = _Thread(partial(self._work_on_thread, job))
            request = job.thread.resume(None)
        else:
            assert job.generators is not None
            rng.set_states(job.generators)
            request = job.thread.resume(self._answer)
        job.generators = None if request is _END else rng.get_states(inside_streams=True)
        return request

    def _work_on_thread(self, job: ShardJob) -> None:
        assert self._adopt_settings is not None
        with ExitStack() as stack:
            self._adopt_settings(stack)
            job.work(job)

    def _put_in_force(self, job: ShardJob) -> None:
        owner = self._real if job.make_state is None else job
        if owner is not self._in_force:
            assert self._graph.isolation is not None
            state = owner.state or (owner.make_state and owner.make_state())
            assert state is not None
            self._in_force.state, self._in_force = self._graph.isolation.swap(state), owner
