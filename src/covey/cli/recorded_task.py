"""One task as the journals have it, and the launch specs that give a program that task's directory and environment."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from covey.core.events import ResourceLease, StartBatch
from covey.executors.command.starter import BatchContext, CommandStarter
from covey.executors.command.with_files import program_spec
from covey.executors.environment import ALL_MASKS, NodeEnvironment
from covey.files.workdir import WorkDir
from covey.model.commands import file_ops_of, pack_params
from covey.model.errors import InputError
from covey.model.file_ops import RunProgram
from covey.model.nodes import Capacity, Hardware
from covey.model.task_ids import existing
from covey.model.task_spec import Command, CommandWithFiles, Context, Function
from covey.report.timeline import Timeline
from covey.sites.job_environment import is_of_job, task_changes
from covey.store.run_directory import RunDir
from covey.system.launch_spec import LaunchSpec


class RecordedTask:
    """A task with its latest options, and its row as `covey tasks` lists it."""

    def __init__(self, run: RunDir, id: int) -> None:
        """Raise InputError if the run has no such task."""
        self.run = run
        self.timeline = Timeline(run, [(id, id + 1)])
        replayed = self.timeline.replayed
        existing([(id, id + 1)], replayed.next_id)
        [(self.block, self.submission)] = replayed.blocks(id, id + 1)
        [self.row] = self.timeline.reader.rows(id, id + 1, self.timeline.live)
        self.template = self.block.template
        contexts = {context.key: context for context in replayed.contexts}
        self.context: Context = contexts[self.template.context]
        if self.template.reused:
            raise InputError(f"task {id} was reused from an earlier run, so this run has no record of how to start it")

    def this_machine(self) -> NodeEnvironment:
        """Return this machine as a node. The job and the GPUs are the caller's, and no longer the submitter's."""
        own = dict(os.environb)
        of_submitters_job = {name: None for name in self.context.env if is_of_job(os.fsdecode(name))}
        masks = {name: own.get(name) for name in ALL_MASKS}
        changes = of_submitters_job | dict(task_changes(own, own)) | masks
        hardware = Hardware(Capacity(len(self._own_lease().cores), site=self.template.needs.site))
        return NodeEnvironment(os.fsencode(self.run.path), "", os.uname().nodename, hardware, None, (*changes.items(),))

    def order(self, lease: ResourceLease | None = None) -> StartBatch:
        return StartBatch(0, [self.block], lease or self._own_lease(), self.context)

    def starter(self, node: NodeEnvironment, order: StartBatch, instead: list[bytes]) -> CommandStarter:
        """Return a starter for the task, on no particular CPUs. A function's starts the argv `instead`."""
        [block] = order.blocks
        if isinstance(self.template.work, Function):
            template = replace(block.template, work=Command())
            block = replace(block, template=template, args=[pack_params(instead)], index=None)
            order = replace(order, blocks=[block])
        unpinned = replace(node, hardware=replace(node.hardware, cpus=()))
        batch = BatchContext(order, unpinned, (None, None, None))
        del batch.env[b"COVEY_SPAWNER"]
        return CommandStarter(block, batch)

    def programs(self, spec: LaunchSpec, site: str) -> Iterator[tuple[RunProgram, WorkDir, LaunchSpec]]:
        """Yield each program of a command that has files, of which a cluster has several. `spec` is the task's."""
        work = self.template.work
        if not isinstance(work, CommandWithFiles):
            return
        env = spec.env | {b"COVEY_SITE": site.encode()}
        workdir = WorkDir(work.file_context, env)
        for op in file_ops_of(self.block, 0):
            if isinstance(op, RunProgram):
                argv, program_env, cwd = program_spec(op, workdir, spec.argv, env)
                yield op, workdir, LaunchSpec(argv, program_env, os.path.join(spec.cwd, cwd) if cwd else spec.cwd)

    def _own_lease(self) -> ResourceLease:
        needs = self.template.needs
        return ResourceLease(tuple(range(needs.cores * (needs.ranks or 1))), (), 0, 0)
