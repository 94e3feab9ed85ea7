"""A worker that is one rank of a warm MPI world. Rank 0 talks to the launcher, and passes each task on."""

import os
import time
from collections.abc import Callable
from typing import Any

from covey.executors import calls
from covey.executors.environment import share_of
from covey.executors.slate import DATA, FINISHED, Batch, Ready, Stopped, Stuck
from covey.executors.worker import Lane, Worker, decode_order
from covey.model.tasks import Block, Failure
from covey.store.results import GATHERED
from covey.system.channel import encode, receive_blocking, send_blocking

_PATIENCE = 1.0  # seconds for which a rank that has failed waits for the others
_ORDER = 1


def _await(condition: Callable[[], object], timeout: float = float("inf")) -> bool:
    """MPI's own waits spin. This one sleeps longer the longer it has waited, so an idle world costs no CPU."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > timeout:
            return False
        time.sleep(min(waited / 20, 0.05))
    return True


class _Rank(Lane):
    def __init__(self, files: list[str], mpi: Any) -> None:
        super().__init__(files)
        self._world = mpi.COMM_WORLD
        self._own = self._world.Dup()
        self._size, self._rank = self._own.size, self._own.rank

    def receive(self) -> Any:
        if self._rank:
            _await(lambda: self._own.iprobe(0, _ORDER))
            data = self._own.recv(source=0, tag=_ORDER)
        else:
            data = receive_blocking(self.orders)
            for rank in range(1, self._size):
                self._own.send(data, rank, _ORDER)
        return data and decode_order(data)

    def serve(self) -> None:
        _await(self._own.Ibarrier().Test)
        if not self._rank:
            send_blocking(self.reports, Ready())
        while batch := self.receive():
            self.blocks = batch.blocks
            if not self._rank:
                self.slate.times[0] = time.time()
            outcome = self._call(batch, batch.blocks[0])
            if not _await(self._own.Ibarrier().Test, _PATIENCE if isinstance(outcome, Failure) else float("inf")):
                self._abort(outcome)
            outcomes = self._own.gather(outcome)
            self.comm.Free()
            self.blocks = []
            if not self._rank:
                send_blocking(self.reports, self._conclude(outcomes))

    def _call(self, batch: Batch, block: Block) -> bytes | Failure:
        # A fresh communicator, so that messages which one task leaves unread cannot reach the next.
        self.comm, pending = self._world.Idup()
        _await(pending.Test)
        try:
            with self.enter(Batch([], share_of(batch.cpus, self._rank, self._size)), block.template):
                function = self.worker.function(block.template.work)
                call: Any = self.worker.load(block.args[0]) if block.args else (block.index or (0,))[:1]
                return self.worker.dump(function(*call) if type(call) is tuple else function(*call[0], **call[1]))
        except BaseException as error:
            error.add_note(f"(on rank {self._rank} of {self._size})")
            return self.worker.describe(error)

    def _conclude(self, outcomes: list[bytes | Failure]) -> Stopped:
        slate = self.slate
        slate.times[1] = time.time()
        if failure := next((outcome for outcome in outcomes if isinstance(outcome, Failure)), None):
            return Stopped(1, failure)
        slate.memory.seek(DATA)
        slate.ends[1] = DATA + slate.memory.write(self.worker.values.shrink(GATHERED + encode(outcomes)))
        slate.control[FINISHED] = 1
        return Stopped(1)

    def _abort(self, outcome: Any) -> None:
        """The others wait for this rank, and would for ever. Have the launcher end them all.

        Several ranks may do so at once, and only a short message passes a pipe in one piece.
        """
        send_blocking(self.reports, Stuck(self.worker.values.store(encode(outcome))))
        while True:
            time.sleep(3600)


def serve_rank(files: list[str]) -> None:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise SystemExit(f'MPI functions need mpi4py: run "pip install mpi4py" ({error})') from None
    *files, stdout, stderr, ranks = files
    if MPI.COMM_WORLD.size != int(ranks):
        raise SystemExit(
            f"asked for {ranks} ranks and got a world of {MPI.COMM_WORLD.size}: mpiexec is from another MPI than "
            "mpi4py's; set COVEY_MPIEXEC to the right one"
        )
    # mpiexec would forward output late, after the result.
    for number, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY), number)
    rank = type(calls.here).caller = _Rank(files, MPI)
    if greeting := rank.receive():
        rank.worker = Worker(greeting)
        rank.serve()
