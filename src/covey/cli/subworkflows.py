"""The program of a sub-workflow's task: it plans the inner workflow, adds its tasks to the run, and waits for them.

It starts in the outer workflow's folder, with its inputs there, and leaves its outputs there.
"""

import os
import signal
import sys
from contextlib import closing
from itertools import pairwise

from msgspec.structs import replace

from covey.cli.args.ids import show_span
from covey.cli.plans import prepare
from covey.cli.requests import ask, next_serial
from covey.cli.terminal import say
from covey.client.connection import Connection
from covey.client.environment import nesting_level, take_context
from covey.files.catalog import Catalog, CatalogRecord, subworkflow_key
from covey.files.errors import StagingError
from covey.files.staging import remove
from covey.files.workdir import WorkDir
from covey.formats.catalog_files import named_catalogs, read_catalogs
from covey.formats.detect import read_file
from covey.formats.pegasus_catalogs import Catalogs, ReplicaEntry
from covey.model import limits
from covey.model.client_messages import Accepted, Answer, DefineContext, Submit, Wait
from covey.model.errors import InputError, RunError
from covey.model.task_spec import Span
from covey.model.tree_messages import KILL, LEND, Mark
from covey.planner.file_locations import FileLocations
from covey.planner.identities import Identities
from covey.planner.plan_state import Plan
from covey.planner.planning import make_plan
from covey.planner.staging import origin_of
from covey.planner.subworkflows import SubworkflowConfig, inherit
from covey.store.run_directory import RunDir
from covey.store.subworkflows import note_plan, plans


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _perform(*sys.argv[1:])
    except (InputError, RunError, StagingError, OSError) as error:
        say(f"covey: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)


def _perform(home: str, key: str, *arguments: str) -> None:
    folder, run, owner = os.getcwd(), RunDir.find(None), int(os.environ["COVEY_TASK_ID"])
    os.chdir(home)
    os.environ["PWD"] = home
    bequest = inherit(Catalog.beside(os.fsencode(home)), key)
    if bequest is None:
        raise InputError("the catalog has lost this sub-workflow's settings; run the outer workflow again")
    if nesting_level() > limits.NESTING:
        raise InputError(f"{bequest.task.program}: sub-workflows are nested more than {limits.NESTING} levels deep")
    with closing(Connection.open(run)) as connection:
        connection.send(Mark([(owner, owner + 1)], LEND))
        _await(connection, plans(run).get(owner, []))  # An earlier attempt's tasks may still be running.
        context = take_context()
        bequest.choices.base = replace(bequest.choices.base, context=context.key, level=nesting_level(), when=None)
        plan = _plan(bequest, folder, list(arguments))
        tasks = prepare(plan)
        plan.catalog.put(plan.setting.latest, CatalogRecord(plan.time))
        accepted = ask(connection, DefineContext(context), Submit(tasks))
        assert isinstance(accepted, Accepted)
        span = accepted.first, accepted.first + sum(each.count for each in tasks)
        note_plan(run, owner, span)
        print(f"{bequest.task.program} is tasks {show_span(*span)}", flush=True)
        if not _await(connection, [span]):
            raise RunError(f"not all of {bequest.task.program} succeeded; see tasks {show_span(*span)}")
    _conclude(plan, folder, key)


def _await(connection: Connection, spans: list[Span]) -> bool:
    try:
        answer = ask(connection, Wait(next_serial(), spans))
    except KeyboardInterrupt:
        connection.send(Mark(spans, KILL))
        raise
    return isinstance(answer, Answer) and answer.succeeded


def _plan(bequest: SubworkflowConfig, folder: str, arguments: list[str]) -> Plan:
    """Of `pegasus-plan`'s arguments, those count that name catalogs, and `--force`."""
    task, choices = bequest.task, bequest.choices
    workflow = read_file(bequest.original or os.path.join(folder, task.program), choices.base, whole=True)
    if isinstance(workflow, list) or not workflow.logical:
        raise InputError(f"{task.program}:1: a sub-workflow must be in one of Pegasus's formats, or in WfFormat")
    properties = dict(pairwise(arguments)).get("--conf", "pegasus.properties")
    defined = "\n".join(word[2:] for word in arguments if word.startswith("-D"))
    catalogs = read_catalogs([*named_catalogs(defined, os.path.join(folder, "")).values()], [folder], properties)
    catalogs.add(choices.catalogs)
    workflow.catalogs.add(catalogs)
    for name in task.inputs:
        path = os.path.join(folder, name)
        if os.path.exists(path):
            places = [path, *[f"sftp://{os.uname().nodename}{path}"] * bequest.private]
            workflow.catalogs.replicas[name] = [ReplicaEntry("local", place) for place in places]
    choices.catalogs, choices.force = Catalogs(), choices.force or "--force" in arguments or "-f" in arguments
    return make_plan(workflow, choices)


def _conclude(plan: Plan, outer: str, key: str) -> None:
    """Hand the outputs up, and tell the outer plan of the inputs that it does not know."""
    identities, folder = Identities(plan), WorkDir(plan.setting, os.environb)
    for name in plan.choices.kept & plan.graph.producers.keys():
        file = origin_of(plan, identities, name)
        if copy := folder.origin(file).outputs.get(file.name):
            folder.send(file.name, copy, os.path.join(outer, name))
            remove(file, folder)
    replicas, inputs = FileLocations(plan, identities), {}
    for name in plan.graph.external:
        for source in replicas.sources(name)[:1]:
            path = os.fsencode(source.location)
            if not source.location.startswith(f"{outer}/") and (digest := plan.catalog.digest(path)):
                inputs[path] = digest
    for position, task in enumerate(plan.workflow.tasks):
        if task.kind == "workflow" and (inner := plan.catalog.get(subworkflow_key(identities.key(position)))):
            inputs |= inner.inputs
    plan.catalog.put(subworkflow_key(key), CatalogRecord(inputs=inputs))
