"""The function executors: warm pools of processes, of threads, and of MPI worlds."""

import errno
import os
from collections.abc import Callable
from time import time

from covey.core.events import BatchProgressed, Event, KillTask, SendSignal, StartBatch
from covey.executors.environment import NodeEnvironment, cpus_of, is_read_at_start, overlay, task_environment
from covey.executors.function.protocol import AddThread, Init
from covey.executors.function.worker_handle import WorkerChannel, WorkerHandle
from covey.model.task_spec import Failure
from covey.store.run_directory import RunDir
from covey.system.loop import Loop
from covey.system.processes import python_command, send_signal


def _require_descriptors() -> None:
    """A launcher that has used up its own can neither see its processes nor end them."""
    if len(os.listdir("/proc/self/fd")) + 32 > (most := os.sysconf("SC_OPEN_MAX")):
        raise OSError(errno.EMFILE, f"each takes 10 of the {most} files that may be open; raise `ulimit -Hn`")


class FunctionExecutor:
    """A worker serves the tasks that agree on all that a process cannot change once its libraries are loaded."""

    def __init__(self, loop: Loop, run: RunDir, place: NodeEnvironment, post: Callable[[Event], None]) -> None:
        self._loop, self._run, self._place, self._hardware, self._post = loop, run, place, place.hardware, post
        self._idle: dict[object, list[WorkerChannel]] = {}
        self._by_age: dict[WorkerChannel, None] = {}  # the idle ones again, the longest idle first
        self._busy: dict[int, WorkerChannel] = {}
        self._trunks: dict[object, WorkerChannel] = {}  # through which a worker of threads is given more lanes

    def start(self, order: StartBatch) -> None:
        template, booking, team = order.blocks[0].template, order.booking, order.blocks[0].team
        threads = template.executor == "thread" and not template.needs.ranks
        env = template.env if threads or not template.env else tuple(e for e in template.env if is_read_at_start(e[0]))
        key = (
            template.context,
            len(booking.cores),
            booking.gpus,
            template.needs.ranks,
            env,
            template.needs.memory.bit_length(),  # What a larger task has left in memory would count against this one.
            threads and (template.cwd,),
            team and team.members,
        )
        # The ranks of a world that spans nodes are pinned once, as they start.
        cpus = () if template.needs.ranks and team and len(team.members) > 1 else cpus_of(self._hardware, booking)
        if idle := self._idle.get(key):
            lane = next((lane for lane in idle if lane.cpus == cpus), idle[-1])
            self._withdraw(lane)
        else:
            try:
                _require_descriptors()
                lane = self._branch(order, key) if threads else self._spawn(order, key, env, None)
            except OSError as error:
                where = f"{os.fsdecode(error.filename)}: " if error.filename else ""
                failure = Failure("crash", f"cannot start a worker: {where}{error.strerror}")
                self._post(BatchProgressed(order.slot, time(), [time()], None, failure, "over"))
                return
        self._busy[order.slot] = lane
        lane.start(order, cpus)

    def kill(self, order: KillTask | SendSignal) -> None:
        if lane := self._busy.get(order.slot):
            lane.process.end() if isinstance(order, KillTask) else send_signal(lane.process.pid, order.signal)

    def send_signal(self, order: SendSignal) -> None:
        self.kill(order)

    def close(self) -> list[int]:
        """Let the idle workers exit in their own time, and give their pids."""
        busy = {lane.process for lane in self._busy.values()}
        lanes = [lane for lane in (*self._by_age, *self._trunks.values()) if lane.process not in busy]
        for lane in lanes:
            lane.close()
        return [lane.process.pid for lane in lanes]

    def _branch(self, order: StartBatch, key: object) -> WorkerChannel:
        trunk = self._trunks.get(key)
        if trunk is None:
            template = order.blocks[0].template
            trunk = self._trunks[key] = self._spawn(order, key, template.env, template.cwd or b".")
        lane = WorkerChannel(trunk.process, key)
        trunk.channel.send(AddThread(lane.files))
        return lane

    def _spawn(
        self, order: StartBatch, key: object, own: tuple[tuple[bytes, bytes | None], ...], cwd: bytes | None
    ) -> WorkerChannel:
        """`cwd` is given for a worker of threads only."""
        self._make_room()
        template, context = order.blocks[0].template, order.context
        ranks = template.needs.ranks
        process = WorkerHandle(self._loop, self._run, self._post, self._on_change)
        lane = WorkerChannel(process, key)
        kind = "mpi" if ranks else "thread" if cwd else "process"
        arguments = [kind, *lane.files, *([*process.files, str(ranks)] if ranks else [])]
        words = list(map(os.fsencode, python_command("covey.executors.function.main", "-u") + arguments))
        place = self._place
        env = overlay(task_environment(order, place, {}), own)
        try:
            if ranks:
                from covey.executors.mpi.launch import launch_ranks

                team = place.team_of(order)
                words, env = launch_ranks(words, env, template, team, place.allocation, pin=len(team) > 1)
            process.spawn(words, env)
        except OSError:
            process.close()
            raise
        folder = os.path.join(context.cwd, cwd) if cwd else context.cwd
        lane.channel.send(Init(self._run.path, place.node, folder, context.path, context.initializer, place.shared))
        return lane

    def _make_room(self) -> None:
        """Keep no more idle workers than would fill the node twice."""
        processes = dict.fromkeys(lane.process for lane in self._by_age)
        for process in list(processes)[: max(0, len(processes) - 2 * self._hardware.capacity.cores)]:
            if not any(lane.order for lane in process.lanes):
                process.end()

    def _on_change(self, lane: WorkerChannel) -> None:
        """A lane has finished its slot, or its process is ending."""
        if lane.order is None:
            self._busy.pop(lane.slot, None)
        if not lane.process.ending:
            self._idle.setdefault(lane.key, []).append(lane)
            self._by_age[lane] = None
        elif lane in self._by_age:
            self._withdraw(lane)
        elif self._trunks.get(lane.key) is lane:
            del self._trunks[lane.key]

    def _withdraw(self, lane: WorkerChannel) -> None:
        del self._by_age[lane]
        idle = self._idle[lane.key]
        idle.remove(lane)
        if not idle:
            del self._idle[lane.key]
