"""Says which steps prepare a batch's software, what each starts from, and how their result changes the batch."""

import os
from collections.abc import Iterator
from typing import Literal

from msgspec.structs import replace
from xxhash import xxh3_128_digest

from covey.core.events import PreparedSoftware, StartBatch
from covey.executors.environment import Env, NodeEnvironment, overlay
from covey.executors.software.containers import fit_container
from covey.model.base_struct import Data
from covey.model.task_spec import Context, Function, Software
from covey.system.channel import encode

_THREADS = b"OMP_NUM_THREADS"


class Step(Data):
    """One step. Equal steps have equal results, so a node takes each only once."""

    kind: Literal["setup", "setup_elsewhere", "programs", "interpreter"]
    software: Software
    submitter: bytes  # A digest of the submitter's directory and variables.
    hosts: tuple[str, ...] = ()  # With "setup_elsewhere", these are a gang's other hosts.


class Request(Data):
    """A step, with all that it starts from. The answer is a `PreparedSoftware` or a `Failure`."""

    step: Step
    before: PreparedSoftware  # The result of the step before it.
    env: Env  # The variables that a task without software would have.
    cwd: bytes
    node: NodeEnvironment


def submitter_digest(context: Context) -> bytes:
    """Return what is equal for submitters whose software can be prepared once for all of them."""
    return xxh3_128_digest(encode((context.cwd, sorted(context.env.items()))))


def steps_for(order: StartBatch, node: NodeEnvironment, submitter: bytes) -> Iterator[Step]:
    block = order.blocks[0]
    software = block.template.needs.software
    assert software
    if software.setup:
        yield Step("setup", Software(software.setup), submitter)
        hosts = {member.host for member in block.gang.members if member.ranks} if block.gang else set()
        if node.allocation and (other_hosts := hosts - {node.host}):
            yield Step("setup_elsewhere", Software(software.setup), submitter, tuple(sorted(other_hosts)))
    if software.has_own_python:
        yield Step("programs", software, submitter)
    if isinstance(block.template.work, Function):
        yield Step("interpreter", software, submitter)


def plain_environment(context: Context, node: NodeEnvironment) -> Env:
    """Return the variables that steps start from. That for threads is left out, to show whether `setup` sets it."""
    env = overlay(context.env.copy(), node.changes) | {b"COVEY_DIR": node.dir, b"COVEY_NODE": node.node.encode()}
    env.pop(_THREADS, None)
    return env


def with_software(order: StartBatch, prepared: PreparedSoftware, node: NodeEnvironment) -> StartBatch:
    """Return the order for an executor, in which the software outranks what the submitter had of its own."""
    template, context = order.blocks[0].template, order.context
    changes = dict(prepared.changes)
    if template.ambient or _THREADS in changes:
        own = {name: value for name, value in template.env if name not in template.ambient or name not in changes}
        env = ({_THREADS: changes[_THREADS]} if _THREADS in changes else {}) | own
        blocks = [replace(each, template=replace(each.template, env=tuple(env.items()))) for each in order.blocks]
        order = replace(order, blocks=blocks)
    if (module_path := changes.get(b"PYTHONPATH")) and not prepared.python:
        folders = [os.path.join(context.cwd, folder) for folder in module_path.split(b":") if folder]
        context = replace(context, path=(*context.path[:1], *folders, *context.path[1:]))
    if prepared.runtime:
        prepared = fit_container(prepared, order, node)
    return replace(order, context=context, software=prepared)
