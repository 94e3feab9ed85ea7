"""One volunteer as the run sees it: a launcher with its journal, whose executors are at the far end of a line."""

import os
from collections.abc import Callable
from time import monotonic, time

from msgspec.structs import replace

from covey.core import events as e
from covey.core.launcher.machine import Launcher
from covey.model.errors import RunError
from covey.model.journal_records import TreeConfig
from covey.model.nodes import Node
from covey.model.task_spec import Command, Failure
from covey.model.tree_messages import Packet
from covey.runtime import process_setup as service
from covey.runtime.journal_writer import NodeJournal
from covey.runtime.machine_driver import HostedMachine, now
from covey.runtime.volunteers.protocol import (
    Chunk,
    Fetch,
    Inward,
    OutputFile,
    Response,
    RunBatch,
    UploadAck,
    UploadChunk,
)
from covey.runtime.volunteers.server.file_tasks import RemoteFileTask
from covey.runtime.volunteers.server.packaging import Packer, Store
from covey.runtime.volunteers.server.validation import ProtocolViolation, RemoteBatch, Uploads, check_call
from covey.store.run_directory import NodeRecord, RunDir
from covey.store.run_reader import recall
from covey.system.processes import identify


class ServerContext:
    """What all guests share. `post` is the root's, and `soon` runs something in its loop."""

    def __init__(
        self,
        run: RunDir,
        settings: TreeConfig,
        post: Callable[[e.Event], None],
        soon: Callable[[Callable[[], object]], None],
    ) -> None:
        self.run, self.post, self.soon = run, post, soon
        self.settings = replace(settings, depth=0)  # They share the root's process, so they never look for it.
        self.store = Store(run)
        self.known: set[str] = set()


class VolunteerProxy:
    def __init__(
        self, home: ServerContext, node: Node, send: Callable[[object], None], on_exit: Callable[[], object]
    ) -> None:
        self.name, self._home, self._send, self._on_exit = node.name, home, send, on_exit
        home.known.add(node.name)
        epoch = service.incarnate(home.run, node.name, NodeRecord(identify(os.getpid())))
        self.scribe = NodeJournal(home.run, node.name, epoch, lambda reason: home.post(e.Interrupted(reason)))
        self.scribe.stamp(node.capacity)
        self._launcher = Launcher(node, epoch, home.settings, now(), None, service.steering_of(node, home.settings))
        self._packer, self._uploads = Packer(home.store), Uploads(home.run, node.name)
        self._loans: dict[int, RemoteBatch] = {}  # by slot
        self._errands: dict[int, RemoteFileTask] = {}
        self._last: Packet | None = None
        self._beaten = 0.0
        self._closed = False
        self.seat = HostedMachine()
        self.seat.machine = self
        self.seat.performers = {
            e.Write: self.scribe.write,
            e.SendUp: self._send_up,
            e.StartBatch: self._start,
            e.KillTask: self._kill,
            e.SendSignal: self._kill,
            e.AnswerDataspaceCall: self._respond,
            e.ReadAttempts: self._recall,
        }
        home.post(e.NodeJoined(node))

    # As a machine: the launcher, but that its exit is not the process's.

    @property
    def alarm(self) -> float:
        return self._launcher.alarm

    def handle(self, event: e.Event, now: float) -> list[e.Action]:
        actions = [] if self._closed else self._launcher.handle(event, now)
        if any(type(action) is e.Exit for action in actions):
            self._home.soon(self._on_exit)
        return [action for action in actions if type(action) is not e.Exit]

    def close(self) -> None:
        self._closed = True
        for errand in self._errands.values():
            errand.abandon()
        self._uploads.close()
        self.scribe.close()
        self._home.post(e.NodeLeft(self.name))

    # From the launcher.

    def _send_up(self, action: e.SendUp) -> None:
        if self.scribe.flush():
            self._last = action.packet
            self._home.post(e.ChildSent(action.packet))

    def _recall(self, order: e.ReadAttempts) -> None:
        self.scribe.flush()
        self.seat.post(e.AttemptsRead(order.audit, recall(self._home.run, self.name, order.claims)))

    def _start(self, order: e.StartBatch) -> None:
        """A batch ends before its first task that has files, and such a task goes alone. The rest is queued again."""
        filed = [
            bool(work.setting if isinstance(work := b.template.work, Command) else work.files) for b in order.blocks
        ]
        if filed[0]:
            block = order.blocks[0]
            order = replace(order, blocks=[block.part(block.first, block.first + 1)])
            self.seat.post(e.BatchProgressed(order.slot, time(), [], None, None, "running"))
            self._errands[order.slot] = RemoteFileTask(
                order, self._packer, self._home.soon, self._lend, self._end_errand
            )
            return
        try:
            self._lend(self._packer.pack(replace(order, blocks=order.blocks[: [*filed, True].index(True)])))
        except (OSError, RunError) as error:
            failure = Failure("crash", f"cannot be sent to a volunteer: {error}")
            self.seat.post(e.BatchProgressed(order.slot, time(), [time()], None, failure, "over"))

    def _lend(self, order: RunBatch) -> None:
        if not self._closed:
            self._loans[order.start.slot] = RemoteBatch(order.start, self.name, self._uploads)
            self._send(order)

    def _end_errand(self, event: e.BatchProgressed) -> None:
        del self._errands[event.slot]
        self.seat.post(event)

    def _kill(self, order: e.KillTask | e.SendSignal) -> None:
        if isinstance(order, e.KillTask) and (errand := self._errands.get(order.slot)):
            errand.killed = True
        if order.slot in self._loans:
            self._send(order)

    def _respond(self, action: e.AnswerDataspaceCall) -> None:
        response = Response(action, [])
        value = action.value and self._packer.value(action.value, response.values)
        self._send(replace(response, respond=replace(action, value=value)))

    # From the volunteer.

    def receive(self, body: Inward | None) -> None:
        """Raise ProtocolViolation if it is to be turned away."""
        if self._last and monotonic() - self._beaten > self._home.settings.beat / 2:
            self._beaten = monotonic()
            self._home.post(e.ChildSent(replace(self._last, messages=[])))
        try:
            self._receive(body)
        except OSError as error:
            self._home.post(e.Interrupted(f"cannot write {error.filename or self._home.run.path}: {error.strerror}"))

    def _receive(self, body: Inward | None) -> None:
        match body:
            case Fetch():
                if (data := self._packer.read(body.digest, body.offset)) is None:
                    raise ProtocolViolation("it asks for something that it has not been offered")
                self._send(Chunk(data))
            case UploadChunk():
                self._uploads.add(body.data, body.last)
                self._send(UploadAck())
            case e.DataspaceCalled():
                call = check_call(body, self._uploads)
                if any(loan.block_of(body.id) for loan in self._loans.values()):
                    self.seat.post(call)
            case e.OutputWritten():
                self.seat.post(self._loan(body.slot).wrote(body))
            case e.UsageSampled():
                self.seat.post(self._loan(body.slot).sampled(body))
            case OutputFile():
                self._loan(body.slot)
                if not (errand := self._errands.get(body.slot)):
                    raise ProtocolViolation("it sends a file that nobody has asked for")
                errand.left(body, os.fsencode(self._home.run / f"values/{self._uploads.take()[0]}"))
            case e.BatchProgressed():
                event = self._loan(body.slot).ran(body)
                if event.then == "over":
                    del self._loans[event.slot]
                if event.slot not in self._errands:
                    self.seat.post(event)
                elif event.then == "over":
                    self._errands[event.slot].answer(event)

    def _loan(self, slot: int) -> RemoteBatch:
        if slot not in self._loans:
            raise ProtocolViolation("it speaks of tasks that it does not have")
        return self._loans[slot]
