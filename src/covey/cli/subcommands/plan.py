"""Say what `covey run FILE` would run, what it would reuse, and why. Nothing is
run, and no file is moved.

examples:
  covey plan sweep.yaml
  covey plan workflow.yml --cluster size=20 --json
  covey plan montage.dax --graph montage.svg
"""

import gc
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator

import msgspec

from covey.cli.args.planner import add_planning_flags
from covey.cli.parsing import Parser
from covey.cli.plans import read_choices
from covey.cli.terminal import emit, printable, say, show_count
from covey.formats.detect import read_file
from covey.model.display_text import clipped
from covey.model.errors import InputError
from covey.model.task_spec import Template
from covey.model.units import parse_count, show_duration
from covey.planner.plan_state import Plan
from covey.planner.planning import make_plan
from covey.planner.site_storage import sites_of
from covey.store.run_directory import RunConfig

_REASONS = 5  # lines for one step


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
    plan = make_plan(workflow, read_choices(workflow, args, Template(), sites))
    if args.graph:
        from covey.planner.drawing import draw_dot, draw_svg

        lines = (draw_svg if args.graph.lower().endswith(".svg") else draw_dot)(plan)
        with open(args.graph, "w", encoding="utf-8", errors="replace") as file:
            file.writelines(f"{line}\n" for line in lines)
    emit([msgspec.json.encode(_document(plan)).decode()] if args.json else _text(plan))
    for warning in (*plan.notes, *plan.faults):
        say("\n".join(map(printable, f"covey: warning: {warning}".split("\n"))))
    return 0


def _counts(plan: Plan) -> dict[str, int]:
    running = sum(plan.runs)
    jobs = sum(plan.runs[members[0]] for members in plan.jobs)
    return {"run": running, "reused": len(plan.runs) - running, "jobs": jobs, "data_tasks": len(plan.data)}


def _document(plan: Plan) -> dict[str, object]:
    listed = [
        {"id": job + 1, "name": printable(task.label), "run": runs, "reason": printable(reason), "site": site or None}
        for task, job, runs, reason, site in zip(
            plan.workflow.tasks, plan.job_of, plan.runs, plan.reasons, plan.sites, strict=True
        )
    ]
    listed += [
        {"id": id, "name": printable(task.label), "run": True, "reason": "it is a data task", "site": task.site or None}
        for id, task in enumerate(plan.data, len(plan.jobs) + 1)
    ]
    return {**plan.figures, **_counts(plan), "runnable": not plan.faults, "plan": listed}


def _text(plan: Plan) -> Iterator[str]:
    figures, counts = plan.figures, _counts(plan)
    nouns = {"tasks": "task", "edges_with_files": "edge", "levels_with_files": "level", "external_inputs": "input"}
    shape = ", ".join(show_count(int(figures[key] or 0), noun) for key, noun in nouns.items())
    yield f"{printable(plan.workflow.file)}: {shape}"
    if (work := figures["total_work_s"]) is not None:
        critical = figures["critical_path_with_files_s"] or 0
        yield f"Work: {show_duration(work)}, of which {show_duration(critical)} on the critical path"
    steps: dict[str, Counter[tuple[bool, str, str]]] = {}
    for task, runs, reason, site in zip(plan.workflow.tasks, plan.runs, plan.reasons, plan.sites, strict=True):
        if task.name not in steps:
            steps[task.name] = Counter()
        steps[task.name][runs, reason, site] += 1
    width = min(40, max(map(len, steps)))
    for name, kinds in steps.items():
        ranked = sorted(kinds.items(), key=lambda item: not item[0][0])
        for (runs, reason, site), count in ranked[:_REASONS]:
            why = printable(reason) + (f"; at {site}" if site else "")
            yield f"  {'run' if runs else 'reuse':<5} {count:>7,}  {clipped(name, 40):<{width}}  {why}"
        if rest := sum(count for _, count in ranked[_REASONS:]):
            yield f"  {'':<5} {rest:>7,}  {clipped(name, 40):<{width}}  more, which --json lists"
    data = Counter(task.label.partition(" ")[0] for task in plan.data)
    clustered = f" as {show_count(counts['jobs'], 'job')}" if counts["jobs"] < counts["run"] else ""
    moves = f"; data tasks: {', '.join(f'{count:,} {kind}' for kind, count in data.items())}" if data else ""
    yield f"{counts['run']:,} to run{clustered}, {counts['reused']:,} reused{moves}"
