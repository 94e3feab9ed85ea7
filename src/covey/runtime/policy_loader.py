"""Loading a run's policies in one of its processes.

They are pickles, and loading them runs code. They come from the run's owner, through the run directory, which only
the owner can write, or from this process's parent.
"""

import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from covey.core.policy.learned_durations import Durations
from covey.core.policy.routing import split_tree
from covey.core.policy.runner import PolicyRunner, describe_fault
from covey.model.errors import InputError, RunError
from covey.model.journal_records import Finished, PolicySpec, TreeConfig
from covey.model.nodes import ROOT, Node, TreeSpec
from covey.store.run_directory import RunDir
from covey.system.processes import PYTHON


def unpickle(kind: str, choice: PolicySpec | None, where: str) -> list[Any]:
    if choice is None:
        return []
    if choice.python not in ("", PYTHON):
        raise RunError(f"the run's {kind} is from Python {choice.python}; resume with that one, or give --{kind} anew")
    sys.path += [entry for entry in map(os.fsdecode, choice.path) if entry not in sys.path]
    try:
        return list(pickle.loads(choice.code))
    except Exception as error:
        raise RunError(describe_fault(kind, where, error)) from None


def plan_routed(launchers: Sequence[TreeSpec], depth: int, routing: PolicySpec, name: str = ROOT) -> TreeSpec:
    return split_tree(launchers, depth, unpickle("routing", routing, name), name, level=int(name != ROOT))


def steer(node: Node, settings: TreeConfig, run: RunDir | None = None) -> PolicyRunner:
    """Given its run, a root learns durations from the earlier run that the order names, and from its own past."""
    try:
        routings = unpickle("routing", settings.routing if node.role != "launcher" else None, node.name)
        steering = PolicyRunner(node, routings, unpickle("order", settings.order, node.name))
    except RunError as error:
        if node.role == "root":  # No client is connected yet, to be told why the run has stopped.
            raise
        steering = PolicyRunner(node, (), ())
        steering.fault = str(error)
    if run and settings.order:
        if settings.order.history:
            with suppress(InputError, RunError, OSError):  # It was there when the run began, and is only a help.
                learn_from(RunDir.find(os.fsdecode(settings.order.history)), steering.durations)
        learn_from(run, steering.durations)
    return steering


def learn_from(run: RunDir, durations: Durations) -> None:
    from covey.core.replay import ReplayedState
    from covey.store.journal import JournalReader

    history = ReplayedState()
    for node, path in run.journals():
        reader = JournalReader(path)
        for offset, _ in reader.scan(output=False):
            for record in reader.records(offset):
                if node == ROOT:
                    history.add(record)
                elif isinstance(record, Finished) and not record.failure:
                    for first, end, (block, _) in history.submitted.get(record.first, record.end):
                        part = record.part(first, end)
                        durations.learn(block.part(first, end), part.start, part.ends)
