"""Hosts a launcher: its state machine, its journal, and the executor that runs its tasks.

There is one way to do that, wherever the tasks run. node/local_launcher.py gives it the executor of this machine, and
volunteers/server/volunteer_node.py gives it one that sends the tasks to a volunteer.
"""

from collections.abc import Callable

from covey.core.events import (
    AnswerDataspaceCall,
    AttemptsRead,
    FindParent,
    ForgetShared,
    Interrupted,
    KillTask,
    ReadAttempts,
    SendSignal,
    SendUp,
    StartBatch,
    UpdateListings,
    Write,
)
from covey.core.launcher.machine import Launcher
from covey.executors.interface import NodeExecutor
from covey.model.journal_records import TreeConfig
from covey.model.nodes import Capacity, Hardware, Node
from covey.model.tree_messages import Aborted, Packet
from covey.runtime.journal_writer import NodeJournal
from covey.runtime.machine_driver import HostedMachine, now
from covey.runtime.process_setup import load_policies_if_any
from covey.store.run_directory import RunDir
from covey.system.loop import Loop

_CLOCK_INTERVAL = 60.0
"""An idle launcher notes the time this often, so that readers know how long it was there, however it ends."""

_ABORT_TIMEOUT = 5.0
"""The seconds that a parent has to stop the run, once this launcher has said that its journal has failed."""


class LauncherRuntime:
    """Puts a new launcher into `hosted`, and performs its actions.

    The executor must report to `hosted.post`. `send_up` carries a packet to the parent, and `find_parent` is called
    while the parent is silent. If the journal fails, the parent is told, unless there is an `on_journal_failure`.
    The host calls `journal.end_turn` after every turn. A launcher that is `alone` in its process groups its writes.
    """

    def __init__(
        self,
        loop: Loop,
        run: RunDir,
        hosted: HostedMachine,
        node: Node,
        incarnation: int,
        tree: TreeConfig,
        *,
        executor: NodeExecutor,
        send_up: Callable[[Packet], object],
        hardware: Hardware | None = None,
        find_parent: Callable[[], object] = lambda: None,
        on_journal_failure: Callable[[str], object] | None = None,
        alone: bool = False,
    ) -> None:
        self._loop = loop
        self._run = run
        self._hosted = hosted
        self._name = node.name
        self._executor = executor
        self._send_up = send_up
        self._last_packet = Packet(node.name, incarnation, 0, 0, [])
        on_failure = on_journal_failure or self._abort
        if alone:
            from covey.runtime.grouped_journal import GroupedJournal

            self.journal: NodeJournal = GroupedJournal(loop, run, node.name, incarnation, on_failure)
        else:
            self.journal = NodeJournal(run, node.name, incarnation, on_failure)
        self.launcher = hosted.machine = Launcher(
            node, incarnation, tree, now(), hardware, load_policies_if_any(node, tree)
        )
        hosted.performers = {
            Write: self.journal.write,
            SendUp: self._report,
            StartBatch: self._start_batch,
            KillTask: executor.kill,
            SendSignal: executor.send_signal,
            AnswerDataspaceCall: executor.answer,
            UpdateListings: executor.update_listings,
            ForgetShared: executor.forget,
            ReadAttempts: self._read_attempts,
            FindParent: lambda _: find_parent(),
        }
        self._keep_writing_clock(node.capacity)

    def close(self) -> list[int]:
        """Stop the launcher and its executor. Return the pids of idle workers, which exit by themselves."""
        self._hosted.stop()
        self._clock_timer.cancel()
        self.journal.write_clock()
        self.journal.finish()
        return self._executor.close()

    def _keep_writing_clock(self, capacity: Capacity | None = None) -> None:
        self.journal.write_clock(capacity)
        self._clock_timer = self._loop.later(_CLOCK_INTERVAL, self._keep_writing_clock)

    def _start_batch(self, order: StartBatch) -> None:
        if order.blocks[0].template.reports_start_at_once:
            self.journal.flush()  # `squeue` reads the journal.
        if not self.journal.failure:
            self._executor.start(order)

    def _read_attempts(self, order: ReadAttempts) -> None:
        from covey.store.run_reader import read_claimed_attempts

        self.journal.flush()
        self._hosted.post(AttemptsRead(order.audit, read_claimed_attempts(self._run, self._name, order.claims)))

    def _report(self, action: SendUp) -> None:
        """Send a packet to the parent, but only once the journal holds all that it tells of."""

        def send() -> None:
            self._last_packet = action.packet
            self._send_up(action.packet)

        self.journal.when_written(send)

    def _abort(self, reason: str) -> None:
        """Send a last packet, which says why nothing more can be reported, and end the launcher a little later."""
        last = self._last_packet
        self._send_up(Packet(last.node, last.incarnation, last.session, last.sequence + 1, [Aborted(reason)]))
        self._loop.later(_ABORT_TIMEOUT, lambda: self._hosted.post(Interrupted(reason)))
