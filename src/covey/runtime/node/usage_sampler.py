"""Publishes what a launcher's running tasks use, and the environment that it gives them, for the command line.

Reading /proc and writing to a shared file system are both left to a thread, so that neither holds up a task.
"""

import os
import threading
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from covey.executors.environment import NodeEnvironment
from covey.executors.interface import RunningTask
from covey.model.errors import RunError
from covey.store.frames import pack_frame, unpack_frame
from covey.store.node_folders import place_of
from covey.store.run_directory import RunDir
from covey.store.usage_samples import SAMPLE_SECONDS, TaskSample, write_samples
from covey.system import processes
from covey.system.loop import Loop


class UsageSampler:
    """Samples the tasks that `running` gives, now and then until it is closed."""

    def __init__(
        self, loop: Loop, run: RunDir, node: NodeEnvironment, incarnation: int, running: Callable[[], list[RunningTask]]
    ) -> None:
        self._loop = loop
        self._run = run
        self._node = node
        self._incarnation = incarnation
        self._running = running
        self._has_published_environment = False
        self._writer: threading.Thread | None = None
        self._sample()

    def close(self) -> None:
        self._timer.cancel()

    def _sample(self) -> None:
        self._timer = self._loop.later(SAMPLE_SECONDS, self._sample)
        tasks = self._running()
        is_writing = self._writer is not None and self._writer.is_alive()
        if not is_writing and (tasks or not self._has_published_environment):
            self._writer = threading.Thread(target=self._write, args=(tasks,), daemon=True)
            self._writer.start()

    def _write(self, tasks: list[RunningTask]) -> None:
        if not os.path.exists(self._run / "key"):  # The run has been deleted, and must not come back.
            return
        node = self._node
        with suppress(OSError, RunError):  # Nothing depends on these files, and the next sample tries again.
            if not self._has_published_environment:
                data = pack_frame(msgspec.msgpack.encode(_without_other_hosts(node)))
                self._run.write(_environment_file(node.node, self._incarnation), 0, [data])
                self._has_published_environment = True
            if tasks:
                write_samples(self._run, node.node, list(map(_sample_of, tasks)))


def _sample_of(task: RunningTask) -> TaskSample:
    if not task.pid:
        return TaskSample(task.id, task.epoch, task.lease, None)
    cpu_seconds, peak_memory = processes.usage_of(task.pid)
    return TaskSample(task.id, task.epoch, task.lease, (max(0.0, cpu_seconds - task.cpu_before), peak_memory))


def _without_other_hosts(node: NodeEnvironment) -> NodeEnvironment:
    """Leave thousands of hosts out of each launcher's file. A batch system only asks whether any of them has GPUs."""
    if not node.allocation:
        return node
    own = [host for host in node.allocation.hosts if host.name == node.host]
    with_gpus = [host for host in node.allocation.hosts if host.gpus and host.name != node.host]
    hosts = (*own, *with_gpus[:1]) if own else node.allocation.hosts
    return replace(node, allocation=replace(node.allocation, hosts=hosts))


def _environment_file(node: str, incarnation: int) -> str:
    return f"usage/{place_of(node)}.{incarnation}.environment"


def read_node_environment(run: RunDir, node: str) -> NodeEnvironment | None:
    """Return what the newest incarnation of a launcher has published, which it does a second after its start."""
    incarnation, _ = run.latest(node)
    with suppress(FileNotFoundError):
        if payload := unpack_frame(run.read_all(_environment_file(node, incarnation))):
            return msgspec.msgpack.decode(payload, type=NodeEnvironment)
    return None
