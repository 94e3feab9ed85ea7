"""Starts and watches the ranks that a gang without MPI has on one host."""

import os
import signal
from collections.abc import Callable, Iterator
from functools import partial

import msgspec
from msgspec.structs import replace

from covey.executors.environment import ALL_MASKS, Env, gpu_mask, other_python, overlay, share_of
from covey.executors.function.protocol import BUFFER_BYTES, PROGRESS, SAMPLE_INTERVAL, ResultBuffer, Stopped
from covey.executors.gang.protocol import RankEnded, RankMessage, RankOutput, RankProgressed, Report, StartRanks
from covey.executors.software.wrapper import SoftwareWrapper
from covey.model.nodes import Capacity, Hardware
from covey.model.task_spec import GangMember
from covey.system import processes
from covey.system.channel import Channel
from covey.system.launch_spec import LaunchSpec, spawn
from covey.system.loop import Loop
from covey.system.output_pipes import STDERR, STDOUT, OutputPipes
from covey.system.shared_descriptors import SharedDescriptors

_CANNOT_RUN = 127
_LONGEST_HELD_LINE = 4096


class HostRanks:
    """The ranks on `host`, which are started at once. What becomes of them goes to `report`."""

    def __init__(self, loop: Loop, order: StartRanks, host: str, report: Callable[[Report], None]) -> None:
        self._ranks: list[_Rank] = []
        first_rank = 0
        for position, member in enumerate(order.plan.members):
            if member.host == host:
                for local_rank, env in enumerate(_environments(order, position, first_rank)):
                    rank = _Rank(loop, first_rank + local_rank, report)
                    rank.start(order, member, env, share_of(member.cpus, local_rank, member.ranks))
                    self._ranks.append(rank)
            first_rank += member.ranks

    @property
    def have_exited(self) -> bool:
        return not any(rank.pid for rank in self._ranks)

    def send_signal(self, number: int) -> None:
        for rank in self._ranks:
            if rank.pid:
                processes.send_signal(rank.pid, number)


def _environments(order: StartRanks, position: int, first_rank: int) -> Iterator[Env]:
    """Yield the environment of each rank of one member.

    As under torchrun, a rank sees all the GPUs that the task has on its node, and takes its own by LOCAL_RANK.
    """
    members = order.plan.members
    member = members[position]
    gpu_names = tuple(dict.fromkeys(member.gpus))
    shared = gpu_mask(Hardware(Capacity(member.cores), (), gpu_names, member.vendor), tuple(range(len(gpu_names))))
    shared[b"COVEY_NODE"] = member.node.encode()
    shared[b"OMP_NUM_THREADS"] = b"%d" % max(1, member.cores // member.ranks)
    shared[b"WORLD_SIZE"] = b"%d" % sum(each.ranks for each in members)
    shared[b"LOCAL_WORLD_SIZE"] = b"%d" % member.ranks
    shared[b"GROUP_RANK"] = b"%d" % position
    own = order.plan.own_variables
    base = {name: value for name, value in order.env.items() if name not in ALL_MASKS or name in own}
    base |= {name: value for name, value in shared.items() if name not in own}
    for local_rank in range(member.ranks):
        yield base | {b"RANK": b"%d" % (first_rank + local_rank), b"LOCAL_RANK": b"%d" % local_rank}


class _Rank:
    """One rank's process. Its `pid` is 0 once it has exited."""

    def __init__(self, loop: Loop, number: int, report: Callable[[Report], None]) -> None:
        self.pid = 0
        self._loop = loop
        self._number = number
        self._report = report
        self._unfinished_lines = {STDOUT: b"", STDERR: b""}
        self._worker: _WorkerLink | None = None
        self._output = OutputPipes(loop, self._on_output)

    def start(self, order: StartRanks, member: GangMember, env: Env, cpus: tuple[int, ...]) -> None:
        argv = order.argv
        software = order.plan.software
        overlay(env, software.changes if software else ())
        wrappers = [SoftwareWrapper(software, is_command=not order.batch)] if software else []
        if order.init and order.batch:
            self._worker = _WorkerLink(self._loop, self._report, self._on_stopped, bool(software and software.runtime))
            self._worker.channel.send(replace(order.init, node=member.node))
            self._worker.channel.send(replace(order.batch, cpus=cpus))
            flags = order.init.program.settings.flags if order.init.program else ()
            python = other_python(software)
            command = processes.python_command("covey.executors.function.main", "-u", *flags, other_python=python)
            argv = [os.fsencode(word) for word in (*command, "process", *self._worker.files)]
        with open(os.devnull) as devnull:
            streams = devnull.fileno(), *self._output.write_ends
            try:
                self.pid = spawn(LaunchSpec(argv, env, order.cwd, cpus, streams), wrappers, own_group=False)
            except OSError as error:
                problem = f"covey: {member.host}: {os.fsdecode(error.filename or '')}: {error.strerror}\n"
                self._report(RankOutput(self._number, STDERR, os.fsencode(problem)))
                self._on_exit(_CANNOT_RUN)
                return
        self._loop.children[self.pid] = self._on_exit

    def _on_output(self, stream: int, new: bytes) -> None:
        """Report whole lines, so that those of different ranks do not run into each other."""
        data = self._unfinished_lines[stream] + new
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if len(data) - end > _LONGEST_HELD_LINE:
            end = len(data)
        self._unfinished_lines[stream] = data[end:]
        if end:
            self._report(RankOutput(self._number, stream, data[:end]))

    def _drain(self) -> None:
        self._output.drain()
        for stream, line in self._unfinished_lines.items():
            if line:
                self._report(RankOutput(self._number, stream, line))
                self._unfinished_lines[stream] = b""

    def _on_stopped(self, stopped: Stopped) -> None:
        """Let a worker that has succeeded exit. One that has failed stays, or its peers would fail because of that."""
        assert self._worker
        if stopped.failure:
            self._drain()
            self._report(RankEnded(self._number, 0, stopped))
        else:
            self._worker.channel.close()

    def _on_exit(self, status: int) -> None:
        self.pid = 0
        ended = RankEnded(self._number, status)
        if worker := self._worker:
            worker.channel.receive_all()
            if worker.stopped and not worker.stopped.failure:  # How it has exited after that does not matter.
                ended = RankEnded(self._number, 0, worker.stopped, worker.buffer.results(0, 1)[0])
            worker.close()
        self._drain()
        self._output.close()
        self._report(ended)


class _WorkerLink:
    """Stands in for the launcher toward a worker that runs one rank. See function/protocol.py."""

    def __init__(
        self, loop: Loop, report: Callable[[Report], None], on_stopped: Callable[[Stopped], None], in_container: bool
    ) -> None:
        self._loop = loop
        self._report = report
        self._on_stopped = on_stopped
        self._shared = SharedDescriptors(names=in_container)
        its_orders, orders = self._shared.pipe()
        reports, its_reports = self._shared.pipe()
        shared_memory = self._shared.memory(BUFFER_BYTES)
        self._its_descriptors = its_orders, its_reports, shared_memory
        self.files = [self._shared.path_of(fd) for fd in self._its_descriptors]
        self.buffer = ResultBuffer(shared_memory)
        self.buffer.clear()
        self.channel = Channel(loop, reports, orders, self._on_message, lambda: None)
        self.stopped: Stopped | None = None
        self._watch_progress(0)

    def close(self) -> None:
        self._timer.cancel()
        self.channel.close()
        self.buffer.close()
        self._shared.remove_names()
        for fd in self._its_descriptors:
            os.close(fd)

    def _watch_progress(self, before: int) -> None:
        count = self.buffer.control[PROGRESS]
        if count != before:
            self._report(RankProgressed())
        self._timer = self._loop.later(SAMPLE_INTERVAL, partial(self._watch_progress, count))

    def _on_message(self, data: bytes) -> None:
        tag, *_ = msgspec.msgpack.decode(data)
        if tag == "Stopped":
            self.stopped = msgspec.msgpack.decode(data, type=Stopped)
            self._on_stopped(self.stopped)
        elif tag != "Ready":
            self._report(RankMessage(data))


def end_descendants(loop: Loop, timeout: float) -> None:
    """Ask all that this process has started to end, and kill what is left after `timeout` seconds."""
    for pid in processes.with_descendants(processes.children_of(os.getpid())):
        processes.send_signal(pid, signal.SIGTERM)
    loop.run_until(lambda: not processes.children_of(os.getpid()), timeout)
    processes.kill_descendants()
