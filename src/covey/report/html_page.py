"""Puts together the page of `covey report`: one HTML file that has no script and loads nothing."""

import gc
import os
import time
from collections.abc import Iterator
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from covey.model.display_text import clipped, last_lines, printable, show_count
from covey.model.journal_records import RunCounts
from covey.model.options import describe_needs
from covey.model.units import show_size
from covey.report.chart_frame import COLOURS, OTHER_KINDS_STYLE, style_of
from covey.report.charts import critical_path_chart, duration_histogram, throughput_chart, use_by_kind_chart
from covey.report.critical_path import PathTask, find_critical_path
from covey.report.failure_groups import FailureGroup, group_failures
from covey.report.findings_and_advice import Finding, Findings
from covey.report.html_elements import table, tag
from covey.report.idle_time import IdleTime
from covey.report.long_lived import long_lived_section, progress_section
from covey.report.node_chart import node_chart
from covey.report.number_formats import show_number, show_share, show_time, time_unit
from covey.report.run_status import count_tasks, show_counts
from covey.report.task_kinds import TaskKind
from covey.report.time_bins import sum_by_bin
from covey.report.timeline import Timeline
from covey.report.utilisation import Utilisation
from covey.store.run_directory import RunDir
from covey.store.run_reader import read_counts

_MOST_KINDS = 30
_MOST_FAILURE_GROUPS = 20
_MOST_PATH_TASKS = 20
_MOST_PILOTS = 100
_QUANTILES = (0, 0.5, 0.95, 1)
_LABEL_OF_SHARE = {  # The keys are CSS classes.
    "worked": "tasks",
    "surplus": "copies not needed",
    "failed": "failed or stopped",
    "ready": "idle, tasks ready",
    "blocked": "idle, dependencies",
    "tail": "idle, last tasks",
    "empty": "idle, no task",
}
_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def make_report(run: RunDir) -> tuple[str, list[Finding]]:
    """Return the page's HTML, and the findings at its top."""
    gc.disable()  # Nothing that is made here is garbage before the end, and looking for some takes a third of the time.
    try:
        return _make_report(run)
    finally:
        gc.enable()


def _make_report(run: RunDir) -> tuple[str, list[Finding]]:
    counts = read_counts(run)
    timeline = Timeline(run, summarised=True)
    utilisation = Utilisation(timeline)
    failure_groups = group_failures(timeline.replayed, [(1, timeline.replayed.next_id)])
    critical_path = find_critical_path(utilisation)
    idle_time = IdleTime(utilisation)
    findings = list(Findings(utilisation, counts, failure_groups, critical_path, idle_time))

    title = f"covey: {printable(os.path.basename(run.path))}"
    body = tag("body", tag("h1", title), *_overview(utilisation, counts))
    if findings:
        body.append(tag("ul", *map(_finding_item, findings), class_="findings"))
    if utilisation.attempt_count:
        body.extend(_core_time_section(utilisation, idle_time))
        body.extend(_use_sections(utilisation))
        body.extend(_node_section(utilisation))
        body.extend(_throughput_section(utilisation))
        body.extend(_durations_section(utilisation.kinds))
        body.extend(_requests_section(utilisation.kinds))
        body.extend(_critical_path_section(utilisation, critical_path))
    body.extend(long_lived_section(timeline))
    body.extend(progress_section(timeline))
    body.extend(_failures_section(utilisation, failure_groups))
    body.extend(_pilots_section(timeline))
    html = tostring(tag("html", _head(title), body, lang="en"), "unicode", method="html")
    return f"<!doctype html>\n{html}", findings


def _head(title: str) -> Element:
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_SECURITY_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", title),
        tag("style", files("covey.report").joinpath("page.css").read_text()),
    )


def _note(text: str) -> Element:
    return tag("p", text, class_="soft")


def _swatch(style: str, name: str) -> Element:
    """Return a name with a square of its colour before it."""
    return tag("span", tag("i", class_=style), clipped(name, 60))


def _kind_swatch(kind: TaskKind) -> Element:
    return _swatch(style_of(kind), kind.name)


def _overview(utilisation: Utilisation, counts: RunCounts) -> Iterator[Element]:
    axis = utilisation.axis
    since = ""
    figures = {"tasks": f"{count_tasks(counts):,}", "failed": f"{counts.failed:,}"}
    if utilisation.launchers:
        since = time.strftime(", from %Y-%m-%d %H:%M %Z", time.localtime(axis.start))
        figures["time"] = show_time(axis.seconds)
        figures["nodes"] = f"{len(utilisation.row_of_node):,}"
    figures |= _figures_of_use("core", utilisation.cores, utilisation.busy_cores, axis.bin_seconds)
    figures |= _figures_of_use("GPU", utilisation.gpus, utilisation.busy_gpus, axis.bin_seconds)
    path = printable(utilisation.timeline.run.path)
    yield _note(f"{path}{since}. {counts.state.capitalize()}: {show_counts(counts)}.")
    yield tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()))


def _figures_of_use(
    noun: str, present: list[float], busy: dict[TaskKind, list[float]], bin_seconds: float
) -> dict[str, str]:
    """Return how much core or GPU time the run had, and the share that was in use."""
    total = sum(present)
    if not total:
        return {}
    unit, unit_seconds = time_unit(total * bin_seconds)
    in_use = sum(map(min, sum_by_bin(busy.values()), present))
    return {
        f"{noun}-{unit}": show_number(total * bin_seconds / unit_seconds),
        f"{noun}s in use": show_share(in_use / total),
    }


def _finding_item(finding: Finding) -> Element:
    """Return a finding as a list item. Only the advice's backquotes mark code, since the fact may hold users' text."""
    parts = finding.advice.split("`")  # The code is at the odd positions.
    advice = [tag("code", part) if index % 2 else part for index, part in enumerate(parts)]
    return tag("li", f"{finding.fact} ", tag("span", *advice, class_="soft"))


def _core_time_section(utilisation: Utilisation, idle_time: IdleTime) -> Iterator[Element]:
    total = utilisation.core_seconds
    busy = total - idle_time.total
    wasted = min(utilisation.wasted_core_seconds, busy)
    surplus = min(utilisation.surplus_core_seconds, busy - wasted)
    core_seconds = {"worked": busy - wasted - surplus, "surplus": surplus, "failed": wasted, **idle_time.core_seconds}
    bars, legend = [], []
    for style, seconds in core_seconds.items():
        if seconds > total / 400:  # Less would be too thin to see.
            label = _LABEL_OF_SHARE[style]
            bars.append(tag("b", class_=style, style=f"flex:{seconds / total:.4f}", title=label))
            legend.append(_swatch(style, f"{show_share(seconds / total)} {label}"))
    unit, _ = time_unit(total)
    yield tag("h2", f"Where the core-{unit} went")
    yield tag("div", *bars, class_="shares")
    yield tag("p", *legend, class_="legend soft")


def _use_sections(utilisation: Utilisation) -> Iterator[Element]:
    axis = utilisation.axis
    legend = [_kind_swatch(kind) for kind in utilisation.kinds[:COLOURS] if kind.core_seconds]
    if len(utilisation.kinds) > COLOURS:
        legend.append(_swatch(OTHER_KINDS_STYLE, "others"))
    yield tag("h2", "Cores in use")
    yield tag("p", *legend, _swatch("idle", "idle"), class_="legend soft")
    yield use_by_kind_chart(axis, "Cores in use", utilisation.busy_cores, utilisation.cores, height=130)
    if axis.gaps:
        yield _note("At each dashed line the run had no node for a while. That time is left out.")
    if any(utilisation.gpus):
        yield tag("h2", "GPUs in use")
        yield use_by_kind_chart(axis, "GPUs in use", utilisation.busy_gpus, utilisation.gpus, height=64)


def _node_section(utilisation: Utilisation) -> Iterator[Element]:
    chart = node_chart(utilisation)
    shows_tasks = chart.find("rect") is not None
    yield tag("h2", "Timeline by node")
    if shows_tasks:
        yield _note("A lane for each core. Attempts that did not succeed are red. Point at a bar for its task.")
    else:
        nodes_per_row = len(utilisation.rows[0].nodes) if utilisation.rows else 1
        yield _note(f"The share of cores in use, for {show_count(nodes_per_row, 'node')} in each row.")
    yield chart


def _throughput_section(utilisation: Utilisation) -> Iterator[Element]:
    yield tag("h2", "Throughput")
    yield _note("Attempts that ended, per second. Those that failed are red.")
    yield throughput_chart(utilisation)


def _durations_section(all_kinds: list[TaskKind]) -> Iterator[Element]:
    kinds = all_kinds[:_MOST_KINDS]
    durations_of = {kind: sorted(kind.durations) for kind in kinds}
    nonempty = [durations for durations in durations_of.values() if durations]
    low = max(1e-7, min((durations[0] for durations in nonempty), default=1))
    high = max([2 * low, *(durations[-1] for durations in nonempty)])
    total_core_seconds = sum(kind.core_seconds for kind in kinds) or 1
    rows: list[list[Element | str]] = [
        [
            _kind_swatch(kind),
            f"{kind.tasks:,}",
            f"{kind.failed_attempts:,}",
            show_share(kind.core_seconds / total_core_seconds),
            *(_show_quantile(durations, quantile) for quantile in _QUANTILES),
            duration_histogram(durations, low, high, style_of(kind)),
        ]
        for kind, durations in durations_of.items()
    ]
    note = "Of attempts that succeeded."
    if len(all_kinds) > len(kinds):
        note += f" These are the {len(kinds)} kinds of {len(all_kinds):,} that took most time."
    scale = f"{show_time(low)} to {show_time(high)}, logarithmic"
    yield tag("h2", "Durations by kind of task")
    yield _note(note)
    yield table(["kind", ">tasks", ">failed attempts", ">core time", ">least", ">median", ">95%", ">most", scale], rows)


def _show_quantile(sorted_durations: list[float], quantile: float) -> str:
    if not sorted_durations:
        return ""
    return show_time(sorted_durations[round(quantile * (len(sorted_durations) - 1))])


def _requests_section(all_kinds: list[TaskKind]) -> Iterator[Element]:
    rows: list[list[Element | str]] = [
        [
            _kind_swatch(kind),
            printable(describe_needs(kind.needs)),
            f"{kind.cores_held or ''}",
            "" if kind.cores_used is None else f"{kind.cores_used:.2f}",
            show_size(kind.needs.memory) if kind.needs.memory else "",
            show_size(kind.peak_memory) if kind.peak_memory else "",
        ]
        for kind in all_kinds[:_MOST_KINDS]
    ]
    yield tag("h2", "Requested and used")
    yield _note(
        "Cores used is CPU time over duration. Peak memory is that of the largest process. Blank: not measured."
    )
    yield table(["kind", "requested", ">cores held", ">cores used", ">memory requested", ">peak memory"], rows)


def _critical_path_section(utilisation: Utilisation, path: list[PathTask]) -> Iterator[Element]:
    if not path:
        return
    took = show_time(path[-1].path_seconds)
    note = f"The longest chain of dependencies has {show_count(len(path))}, and ran for {took}. "
    note += "A thin bar is time for which a task was ready."
    if len(path) > _MOST_PATH_TASKS:
        note += f" The table has its {_MOST_PATH_TASKS} longest tasks."
    longest = set(sorted(path, key=lambda task: task.end - task.start, reverse=True)[:_MOST_PATH_TASKS])
    rows = [
        [
            f"{task.id}",
            clipped(utilisation.timeline.name(task.id), 100),
            show_time(max(0.0, task.start - utilisation.range_of(task.id).ready_at)),
            show_time(task.end - task.start),
        ]
        for task in path
        if task in longest
    ]
    yield tag("h2", "Critical path")
    yield _note(note)
    yield critical_path_chart(utilisation, path)
    yield table([">task", "name", ">ready for", ">ran for"], rows)


def _failures_section(utilisation: Utilisation, groups: list[FailureGroup]) -> Iterator[Element]:
    by_cause = utilisation.failures_by_cause
    if groups or by_cause:
        yield tag("h2", "Failures by cause")
    if by_cause:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in by_cause.most_common())
        yield _note(f"Attempts that did not succeed, with those that were retried: {causes}.")
    for group in groups[:_MOST_FAILURE_GROUPS]:
        yield from _failure_group(utilisation.timeline, group)
    if others := sum(group.count for group in groups[_MOST_FAILURE_GROUPS:]):
        yield _note(f"{show_count(others)} failed in other ways.")


def _failure_group(timeline: Timeline, group: FailureGroup) -> Iterator[Element]:
    ids = tag("span", group.ids.replace(",", ", "), class_="soft")
    yield tag("h3", f"{group.cause}: {show_count(group.count)} ", ids)
    for id, failure in group.examples:
        where = f" on {failure.node}" if failure.node else ""
        yield tag("p", f"Task {id} ({clipped(timeline.name(id), 100)}){where}: {clipped(failure.detail, 300)}")
        if lines := last_lines(failure.stderr, 8):
            yield tag("pre", "\n".join(lines))


def _pilots_section(timeline: Timeline) -> Iterator[Element]:
    pilots = list(timeline.replayed.pilots.values())[-_MOST_PILOTS:]
    if pilots:
        fields = "name", "spec", "job", "state", "detail"
        yield tag("h2", "Pilots")
        yield table(fields, ([clipped(pilot.describe()[field], 300) for field in fields] for pilot in pilots))
