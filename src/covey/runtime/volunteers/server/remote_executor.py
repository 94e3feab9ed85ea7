"""The executor of a volunteer's launcher. It sends orders to the volunteer, and checks and posts its reports."""

import os
from collections.abc import Callable
from itertools import takewhile
from time import time

from msgspec.structs import replace

from covey.core.events import (
    AnswerDataspaceCall,
    BatchProgressed,
    DataspaceCalled,
    Event,
    ForgetShared,
    KillTask,
    OutputWritten,
    SendSignal,
    StartBatch,
    UpdateListings,
    UsageSampled,
)
from covey.model.errors import RunError
from covey.runtime.volunteers.protocol import (
    Chunk,
    Fetch,
    OutputFile,
    ProtocolViolation,
    RunBatch,
    RunMessage,
    UploadAck,
    UploadChunk,
    VolunteerMessage,
)
from covey.runtime.volunteers.server.blobs import OfferedBlobs, RunFiles
from covey.runtime.volunteers.server.file_tasks import RemoteFileTask
from covey.runtime.volunteers.server.packaging import Packer, unsendable
from covey.runtime.volunteers.server.uploads import Uploads
from covey.runtime.volunteers.server.validation import RemoteBatch, check_call, check_usage


class RemoteExecutor:
    """The `NodeExecutor` whose tasks run on one volunteer.

    `send` carries a message to the volunteer, and `post` an event to the launcher. The threads of tasks with files
    come back to the root's loop through `call_in_loop`.
    """

    def __init__(
        self,
        node: str,
        files: RunFiles,
        send: Callable[[RunMessage], None],
        post: Callable[[Event], None],
        call_in_loop: Callable[[Callable[[], object]], None],
    ) -> None:
        self._node = node
        self._run = files.run
        self._send = send
        self._post = post
        self._call_in_loop = call_in_loop
        self._offered = OfferedBlobs(files)
        self._packer = Packer(files, self._offered)
        self._uploads = Uploads(files.run, node)
        self._batches: dict[int, RemoteBatch] = {}  # those that the volunteer has now, by slot
        self._file_tasks: dict[int, RemoteFileTask] = {}  # by slot

    # Orders from the launcher.

    def start(self, order: StartBatch) -> None:
        """Send a batch. It ends before its first task that has files, and such a task goes alone.

        The launcher queues again whatever a batch has left out.
        """
        if order.blocks[0].template.has_files:
            self._start_file_task(order)
            return
        blocks = list(takewhile(lambda block: not block.template.has_files, order.blocks))
        try:
            batch = self._packer.pack(replace(order, blocks=blocks))
        except (OSError, RunError) as error:
            self._post(BatchProgressed(order.slot, time(), [time()], None, unsendable(error), "over"))
        else:
            self._send_batch(batch)

    def kill(self, order: KillTask) -> None:
        if file_task := self._file_tasks.get(order.slot):
            file_task.kill()
        if order.slot in self._batches:
            self._send(order)

    def send_signal(self, order: SendSignal) -> None:
        if order.slot in self._batches:
            self._send(order)

    def answer(self, order: AnswerDataspaceCall) -> None:
        self._send(self._packer.pack_answer(order))

    def update_listings(self, order: UpdateListings) -> None:
        """Tell a volunteer nothing, since it is not trusted to call actors or services."""

    def forget(self, order: ForgetShared) -> None:
        self._send(order)

    def close(self) -> list[int]:
        """Drop all that is under way. No worker of this executor is a process on this machine, so none is returned."""
        for file_task in self._file_tasks.values():
            file_task.abandon()
        self._uploads.close()
        return []

    def _start_file_task(self, order: StartBatch) -> None:
        block = order.blocks[0]
        alone = replace(order, blocks=[block.part(block.first, block.first + 1)])
        self._post(BatchProgressed(order.slot, time(), [], None, None, "running"))
        self._file_tasks[order.slot] = RemoteFileTask(
            alone, self._run, self._packer, self._call_in_loop, self._send_batch, self._end_file_task
        )

    def _end_file_task(self, event: BatchProgressed) -> None:
        del self._file_tasks[event.slot]
        self._post(event)

    def _send_batch(self, batch: RunBatch) -> None:
        self._batches[batch.start.slot] = RemoteBatch(batch.start, self._node, self._uploads)
        self._send(batch)

    # Messages from the volunteer.

    def receive(self, message: VolunteerMessage) -> None:
        """Act on a message. Raise ProtocolViolation if it is false, and OSError if an upload cannot be stored."""
        match message:
            case Fetch():
                self._send(Chunk(self._offered.read(message.digest, message.offset)))
            case UploadChunk():
                self._uploads.add(message.data, message.last)
                self._send(UploadAck())
            case DataspaceCalled():
                self._on_call(message)
            case OutputWritten():
                self._post(self._batch_in(message.slot).check_output(message))
            case UsageSampled():
                self._batch_in(message.slot)
                self._post(check_usage(message))
            case OutputFile():
                self._on_output_file(message)
            case BatchProgressed():
                self._on_progress(message)

    def _batch_in(self, slot: int) -> RemoteBatch:
        """Return the batch that the volunteer has in this slot. It may speak of no other."""
        if slot not in self._batches:
            raise ProtocolViolation("it speaks of tasks that it does not have")
        return self._batches[slot]

    def _on_call(self, event: DataspaceCalled) -> None:
        checked = check_call(event, self._uploads)
        # A call may come just after its copy has been reported as ended. That is no violation.
        if any(batch.block_of(event.id) for batch in self._batches.values()):
            self._post(checked)

    def _on_output_file(self, file: OutputFile) -> None:
        self._batch_in(file.slot)
        file_task = self._file_tasks.get(file.slot)
        if not file_task:
            raise ProtocolViolation("it sends a file that nobody has asked for")
        upload = self._uploads.claim()
        file_task.add_output(file, os.fsencode(self._run / f"values/{upload.file}"))

    def _on_progress(self, reported: BatchProgressed) -> None:
        event = self._batch_in(reported.slot).check_progress(reported)
        if event.then == "over":
            del self._batches[event.slot]
        file_task = self._file_tasks.get(event.slot)
        if file_task is None:
            self._post(event)
        elif event.then == "over":
            file_task.on_program_ended(event)
