"""A worker that is one rank of a warm MPI world. One rank, the leader, talks to the launcher and passes each task on.

That is rank 0, unless Slurm has put another host first. If the world spans hosts, only the leader can open the
launcher's files, and the others' output comes through relay.py.
"""

import os
import select
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from covey.executors import task_context as calls
from covey.executors.environment import share_of
from covey.executors.function.protocol import DATA, FINISHED, Batch, Ready, Stopped, Stuck, open_slate
from covey.executors.function.worker import BatchRunner, Worker, decode_order
from covey.executors.mpi.output_relay import MARK
from covey.model.journal_records import GATHERED, Usage
from covey.model.task_spec import Block, Failure
from covey.system.channel import encode, receive_blocking, send_blocking
from covey.system.usage import WORTH_METERING

_PATIENCE = 1.0  # seconds for which a rank that has failed waits for the others
_SILENCE = 10.0  # seconds after which a rank stops waiting for what another host should do
_ORDER, _STUCK = 1, 2


def _await(condition: Callable[[], object], timeout: float = float("inf")) -> bool:
    """MPI's own waits spin. This one sleeps longer the longer it has waited, so an idle world costs no CPU."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > timeout:
            return False
        time.sleep(min(waited / 20, 0.05))
    return True


class _Rank(BatchRunner):
    def __init__(self, files: list[str], mpi: Any, leader: str, relay: str) -> None:
        """Only a world on several nodes names its `leader`, and only one on several hosts has a `relay`."""
        self._world = mpi.COMM_WORLD
        self._own = self._world.Dup()
        self._size, self._rank = self._own.size, self._own.rank
        self._leader, self._pinned = int(leader or 0), bool(leader)
        self._leads = self._rank == self._leader
        self._is_far = bool(relay) and not self._leads
        self._receipts = os.open(relay, os.O_RDONLY) if relay and self._leads else None
        self._in_task = threading.Lock()  # free while the leader runs a task
        self._in_task.acquire()
        *files, stdout, stderr = files
        if self._is_far:
            files = [os.devnull, os.devnull, f"/proc/self/fd/{open_slate()}"]
            self._streams = os.dup(1), os.dup(2)  # A task may redirect its own.
        else:  # mpiexec would forward output late, after the result.
            for number, path in ((1, stdout), (2, stderr)):
                os.dup2(os.open(path, os.O_WRONLY), number)
        super().__init__(files)
        if self._receipts is not None and mpi.Query_thread() == mpi.THREAD_MULTIPLE:
            threading.Thread(target=self._listen, daemon=True).start()

    def receive(self) -> Any:
        if not self._leads:
            _await(lambda: self._own.iprobe(self._leader, _ORDER))
            data = self._own.recv(source=self._leader, tag=_ORDER)
        else:
            data = receive_blocking(self.orders)
            for rank in range(self._size):
                if rank != self._rank:
                    self._own.send(data, rank, _ORDER)
        return data and decode_order(data)

    def serve(self) -> None:
        _await(self._own.Ibarrier().Test)
        if self._leads:
            send_blocking(self.reports, Ready())
        while batch := self.receive():
            self.blocks = batch.blocks
            if self._leads:
                self.slate.times[0] = time.time()
            self._in_task.release()
            self.meter.start()
            start, outcome = time.monotonic(), self._call(batch, batch.blocks[0])
            usage = self.meter.read() if time.monotonic() - start >= WORTH_METERING else None
            if self._is_far:
                for stream in self._streams:
                    os.write(stream, MARK)
            if not _await(self._own.Ibarrier().Test, _PATIENCE if isinstance(outcome, Failure) else float("inf")):
                self._abort(outcome)
            self._in_task.acquire()
            outcomes = self._own.gather((outcome, usage), self._leader)
            self.comm.Free()
            self.blocks = []
            if self._leads:
                self._await_output()
                send_blocking(self.reports, self._conclude(*zip(*outcomes, strict=True)))

    def _await_output(self) -> None:
        due = 2 * (self._size - 1)
        while self._receipts is not None and due and select.select([self._receipts], [], [], _SILENCE)[0]:
            due -= len(os.read(self._receipts, due)) or due

    def _listen(self) -> None:
        """The leader may be waiting for the very rank that has failed, so a thread has to hear of it."""
        while True:
            time.sleep(_PATIENCE / 4)
            with self._in_task:
                if self._own.iprobe(tag=_STUCK):
                    self._abort(self._own.recv(tag=_STUCK))

    def _call(self, batch: Batch, block: Block) -> bytes | Failure:
        # A fresh communicator, so that messages which one task leaves unread cannot reach the next.
        self.comm, pending = self._world.Idup()
        _await(pending.Test)
        try:
            cpus = () if self._pinned else share_of(batch.cpus, self._rank, self._size)
            with self.enter(Batch([], cpus), block.template):
                function = self.worker.function(block.template.work)
                call: Any = self.worker.load(block.args[0]) if block.args else (block.index or (0,))[:1]
                value = function(*call) if type(call) is tuple else function(*call[0], **call[1])
                self.end_if_forked()
                return self.worker.dump(value)
        except BaseException as error:
            self.end_if_forked(error)
            error.add_note(f"(on rank {self._rank} of {self._size})")
            return self.worker.describe(error)

    def _conclude(self, outcomes: Sequence[bytes | Failure], usages: Sequence[Usage | None]) -> Stopped:
        known = [each for each in usages if each]
        usage = (sum(cpu for cpu, _ in known), max(peak for _, peak in known)) if known else None
        slate = self.slate
        slate.times[1] = time.time()
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, Failure)), None):
            return Stopped(1, failure, usage)
        slate.memory.seek(DATA)
        slate.ends[1] = DATA + slate.memory.write(self.worker.values.shrink(GATHERED + encode(outcomes)))
        slate.control[FINISHED] = 1
        return Stopped(1, None, usage)

    def _abort(self, outcome: Any) -> None:
        """The others wait for this rank, and would for ever. Have the launcher end them all.

        Several ranks may do so at once, and only a short message passes a pipe in one piece.
        """
        if self._is_far:
            _await(self._own.isend(outcome, self._leader, _STUCK).Test, _SILENCE)
            time.sleep(_SILENCE)  # This MPI allows no threads, or the leader's task keeps the interpreter to itself.
            sys.stderr.buffer.write(outcome.stderr)
            self._world.Abort(1)
        send_blocking(self.reports, Stuck(self.worker.values.store(encode(outcome))))
        while True:
            time.sleep(3600)


def serve_rank(files: list[str]) -> None:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise SystemExit(f'MPI functions need mpi4py: run "pip install mpi4py" ({error})') from None
    *files, ranks = files
    if MPI.COMM_WORLD.size != int(ranks):
        raise SystemExit(
            f"asked for {ranks} ranks and got a world of {MPI.COMM_WORLD.size}: mpiexec is from another MPI than "
            "mpi4py's; set COVEY_MPIEXEC to the right one"
        )
    leader, relay = (os.environ.pop(name, "") for name in ("COVEY_LEADER", "COVEY_RELAY"))
    rank = type(calls.here).caller = _Rank(files, MPI, leader, relay)
    if greeting := rank.receive():
        rank.worker = Worker(greeting)
        rank.serve()
