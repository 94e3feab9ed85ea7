"""Say what `covey run FILE` would run, what it would reuse, and why. Nothing is
run, and no file is moved.

examples:
  covey plan sweep.yaml
  covey plan workflow.yml --cluster size=20 --json
  covey plan montage.dax --graph montage.svg
"""

import gc
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import itemgetter

import msgspec

from covey.cli.args.planner import add_planning_flags
from covey.cli.parsing import Parser
from covey.cli.terminal import print_message, print_results
from covey.cli.workflow_planning import read_planner_options
from covey.formats.detect_format import read_file
from covey.model.display_text import clipped, printable, show_count
from covey.model.errors import InputError
from covey.model.task_spec import Template
from covey.model.units import parse_count, show_duration
from covey.planner.make_plan import make_plan
from covey.planner.plan_and_options import Plan
from covey.planner.site_storage import sites_of
from covey.store.run_directory import RunConfig

_MOST_LINES_PER_STEP = 5
_WIDEST_NAME = 40


def configure(parser: Parser) -> None:
    parser.usage = "%(prog)s [OPTION ...] FILE"
    add = parser.add_argument
    add("file", metavar="FILE", help="whatever `covey run` takes")
    add("--json", action="store_true", help="print one JSON object, with every task")
    add("--graph", metavar="FILE", help="draw the graph: as SVG if FILE ends in .svg, or else for Graphviz")
    add("-j", "--max-workers", type=int, metavar="N", help="as for `covey run`")
    add("--pilot", action="append", metavar="SPEC", help="as for `covey run`; no pilot is started")
    add_planning_flags(parser)


def perform(args: Namespace) -> int:
    if args.graph and args.graph.lower().endswith((".png", ".pdf", ".jpg", ".jpeg")):
        raise InputError(f'--graph: cannot draw "{args.graph}"; name an .svg file, or a .dot file for Graphviz')
    gc.disable()  # A large workflow is millions of objects, none of them garbage.
    cores = None if args.max_workers is None else parse_count(args.max_workers, 1)
    sites = sites_of(RunConfig(max_workers=cores, pilots=tuple(args.pilot or ())))
    workflow = read_file(args.file, Template(), whole=True)
    assert not isinstance(workflow, list)
    plan = make_plan(workflow, read_planner_options(workflow, args, Template(), sites))
    if args.graph:
        _write_graph(plan, args.graph)
    if args.json:
        print_results([msgspec.json.encode(_describe_plan(plan)).decode()])
    else:
        print_results([*_show_shape(plan), *_show_steps(plan), _show_totals(plan)])
    for warning in (*plan.notes, *plan.faults):
        lines = f"covey: warning: {warning}".split("\n")
        print_message("\n".join(map(printable, lines)))
    return 0


def _write_graph(plan: Plan, path: str) -> None:
    from covey.planner.drawing import draw_dot, draw_svg

    lines = draw_svg(plan) if path.lower().endswith(".svg") else draw_dot(plan)
    with open(path, "w", encoding="utf-8", errors="replace") as file:
        file.writelines(f"{line}\n" for line in lines)


def _count(plan: Plan) -> dict[str, int]:
    """Return the plan's counts, under their keys in JSON. There, "jobs" are the clusters of tasks that will run."""
    to_run = sum(plan.runs)
    clusters = sum(1 for members in plan.clusters if plan.runs[members[0]])
    return {"run": to_run, "reused": len(plan.runs) - to_run, "jobs": clusters, "data_tasks": len(plan.data_tasks)}


def _describe_plan(plan: Plan) -> dict[str, object]:
    """Return the object that `--json` prints. A task's id is its cluster's, and the data tasks come after those."""

    def describe_task(id: int, label: str, runs: bool, reason: str, site: str) -> dict[str, object]:
        return {"id": id, "name": printable(label), "run": runs, "reason": printable(reason), "site": site or None}

    columns = zip(plan.workflow.tasks, plan.cluster_of, plan.runs, plan.reasons, plan.sites, strict=True)
    tasks = [
        describe_task(cluster + 1, task.label, runs, reason, site) for task, cluster, runs, reason, site in columns
    ]
    for id, data_task in enumerate(plan.data_tasks, len(plan.clusters) + 1):
        tasks.append(describe_task(id, data_task.label, True, "it is a data task", data_task.site))
    return {**plan.figures, **_count(plan), "runnable": not plan.faults, "plan": tasks}


def _show_shape(plan: Plan) -> Iterator[str]:
    figures = plan.figures
    nouns = {"tasks": "task", "edges_with_files": "edge", "levels_with_files": "level", "external_inputs": "input"}
    shape = ", ".join(show_count(int(figures[key] or 0), noun) for key, noun in nouns.items())
    yield f"{printable(plan.workflow.file)}: {shape}"
    work = figures["total_work_s"]
    if work is not None:
        critical = figures["critical_path_with_files_s"] or 0
        yield f"Work: {show_duration(work)}, of which {show_duration(critical)} on the critical path"


def _show_steps(plan: Plan) -> Iterator[str]:
    """Yield for each step a line for each decision about its tasks, with the decisions to run first."""
    # A decision is whether to run, why, and at which site.
    decisions_of_step: dict[str, Counter[tuple[bool, str, str]]] = defaultdict(Counter)
    for task, runs, reason, site in zip(plan.workflow.tasks, plan.runs, plan.reasons, plan.sites, strict=True):
        decisions_of_step[task.name][runs, reason, site] += 1
    name_width = min(_WIDEST_NAME, max(map(len, decisions_of_step)))
    for step, decisions in decisions_of_step.items():
        name = clipped(step, _WIDEST_NAME).ljust(name_width)
        ordered = sorted(decisions, key=itemgetter(0), reverse=True)
        for runs, reason, site in ordered[:_MOST_LINES_PER_STEP]:
            verb = "run" if runs else "reuse"
            where = f"; at {site}" if site else ""
            yield f"  {verb:<5} {decisions[runs, reason, site]:>7,}  {name}  {printable(reason)}{where}"
        if rest := sum(decisions[decision] for decision in ordered[_MOST_LINES_PER_STEP:]):
            yield f"  {'':<5} {rest:>7,}  {name}  more, which --json lists"


def _show_totals(plan: Plan) -> str:
    counts = _count(plan)
    text = f"{counts['run']:,} to run"
    if counts["jobs"] < counts["run"]:
        text += f" as {show_count(counts['jobs'], 'job')}"
    text += f", {counts['reused']:,} reused"
    if data_tasks := Counter(task.kind for task in plan.data_tasks):
        text += "; data tasks: " + ", ".join(f"{count:,} {kind}" for kind, count in data_tasks.items())
    return text
