"""The report: one HTML file with no script, which loads nothing."""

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
from covey.report import charts
from covey.report.amounts import show_number, show_share, show_time, time_unit
from covey.report.counts import count_tasks, show_counts
from covey.report.failures import Group, group_failures
from covey.report.findings import Finding, Findings
from covey.report.kinds import Kind
from covey.report.markup import table, tag
from covey.report.series import summed
from covey.report.timeline import Timeline
from covey.report.utilisation import Account
from covey.report.waits import Chains, Idleness, Link
from covey.store.run_directory import RunDir
from covey.store.run_reader import read_tally

_KINDS, _GROUPS, _LINKS = 30, 20, 20
_SHARES = {
    "worked": "tasks",
    "surplus": "copies not needed",
    "failed": "failed or stopped",
    "ready": "idle, tasks ready",
    "blocked": "idle, dependencies",
    "tail": "idle, last tasks",
    "empty": "idle, no task",
}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def make_report(run: RunDir) -> tuple[str, list[Finding]]:
    gc.disable()  # Nothing that is made here is garbage before the end, and looking for some takes a third of the time.
    try:
        return _make(run)
    finally:
        gc.enable()


def _make(run: RunDir) -> tuple[str, list[Finding]]:
    tally, chronicle = read_tally(run), Timeline(run)
    account = Account(chronicle)
    groups = group_failures(chronicle.history, [(1, chronicle.history.next_id)])
    chain = Chains(account).longest()
    idleness = Idleness(account)
    findings = list(Findings(account, tally, groups, chain, idleness))
    title = f"covey: {printable(os.path.basename(run.path))}"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("link", rel="icon", href="data:,"),
        tag("title", title),
        tag("style", files("covey.report").joinpath("page.css").read_text()),
    )
    body = tag("body", tag("h1", title), *_summary(account, tally))
    if findings:
        body.append(tag("ul", *map(_finding, findings), class_="findings"))
    if account.stretches:
        body.extend([*_shares(account, idleness), *_use(account)])
        body.extend([*_kinds(account.kinds[:_KINDS], len(account.kinds)), *_path(account, chain)])
    body.extend([*_failures(account, groups), *_pilots(chronicle)])
    return f"<!doctype html>\n{tostring(tag('html', head, body, lang='en'), 'unicode', method='html')}", findings


def _note(text: str) -> Element:
    return tag("p", text, class_="soft")


def _summary(account: Account, tally: RunCounts) -> Iterator[Element]:
    axis = account.axis
    when = time.strftime(", from %Y-%m-%d %H:%M %Z", time.localtime(axis.start)) if account.lives else ""
    yield _note(f"{printable(account.chronicle.run.path)}{when}. {tally.state.capitalize()}: {show_counts(tally)}.")
    figures = {"tasks": f"{count_tasks(tally):,}", "failed": f"{tally.failed:,}"}
    if account.lives:
        figures |= {"time": show_time(axis.seconds), "nodes": f"{len(account.row_of):,}"}
    for noun, there, busy in ("core", account.cores, account.busy_cores), ("GPU", account.gpus, account.busy_gpus):
        if total := sum(there):
            unit, size = time_unit(total * axis.step)
            figures[f"{noun}-{unit}"] = show_number(total * axis.step / size)
            figures[f"{noun}s in use"] = show_share(sum(map(min, summed(busy.values()), there)) / total)
    yield tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in figures.items()))


def _finding(finding: Finding) -> Element:
    """Only the advice has code in it. The fact may hold users' text."""
    fact, advice = finding
    parts = [tag("code", part) if at % 2 else part for at, part in enumerate(advice.split("`"))]
    return tag("li", f"{fact} ", tag("span", *parts, class_="soft"))


def _swatch(style: str, name: str) -> Element:
    return tag("span", tag("i", class_=style), clipped(name, 60))


def _named(kind: Kind) -> Element:
    return _swatch(charts.colour(kind), kind.name)


def _shares(account: Account, idleness: Idleness) -> Iterator[Element]:
    total = sum(account.cores) * account.axis.step
    worked = total - sum(idleness.seconds.values())
    wasted = min(account.wasted, worked)
    surplus = min(account.surplus, worked - wasted)
    seconds = {"worked": worked - wasted - surplus, "surplus": surplus, "failed": wasted, **idleness.seconds}
    parts = [(style, _SHARES[style], amount / total) for style, amount in seconds.items() if amount > total / 400]
    yield tag("h2", f"Where the core-{time_unit(total)[0]} went")
    bars = (tag("b", class_=style, style=f"flex:{share:.4f}", title=name) for style, name, share in parts)
    yield tag("div", *bars, class_="shares")
    legend = (_swatch(style, f"{show_share(share)} {name}") for style, name, share in parts)
    yield tag("p", *legend, class_="legend soft")


def _use(account: Account) -> Iterator[Element]:
    legend = [_named(kind) for kind in account.kinds[: charts.COLOURS] if kind.core_seconds]
    legend += [_swatch(f"k{charts.COLOURS}", "others")] * (len(account.kinds) > charts.COLOURS)
    yield tag("h2", "Cores in use")
    yield tag("p", *legend, _swatch("idle", "idle"), class_="legend soft")
    yield charts.stacked(account.axis, "Cores in use", charts.layers_of(account.busy_cores), account.cores, 130)
    if account.axis.breaks:
        yield _note("At each dashed line the run had no node for a while. That time is left out.")
    if any(account.gpus):
        yield tag("h2", "GPUs in use")
        yield charts.stacked(account.axis, "GPUs in use", charts.layers_of(account.busy_gpus), account.gpus, 64)
    timeline, size = charts.timeline(account), len(account.rows[0].nodes) if account.rows else 1
    yield tag("h2", "Timeline by node")
    if timeline.find("rect") is None:
        yield _note(f"The share of cores in use, for {show_count(size, 'node')} in each row.")
    else:
        yield _note("A lane for each core. Attempts that did not succeed are red. Point at a bar for its task.")
    yield timeline
    yield tag("h2", "Throughput")
    yield _note("Attempts that ended, per second. Those that failed are red.")
    yield charts.throughput(account)


def _kinds(kinds: list[Kind], count: int) -> Iterator[Element]:
    durations = {kind: sorted(kind.durations) for kind in kinds}
    timed = [each for each in durations.values() if each]
    low = max(1e-7, min((each[0] for each in timed), default=1))
    high = max([2 * low, *(each[-1] for each in timed)])
    total = sum(kind.core_seconds for kind in kinds) or 1
    yield tag("h2", "Durations by kind of task")
    yield _note(
        "Of attempts that succeeded."
        + (f" These are the {len(kinds)} kinds of {count:,} that took most time." if count > len(kinds) else "")
    )
    scale = f"{show_time(low)} to {show_time(high)}, logarithmic"
    yield table(
        ["kind", ">tasks", ">failed attempts", ">core time", ">least", ">median", ">95%", ">most", scale],
        (
            [
                _named(kind),
                f"{kind.tasks:,}",
                f"{kind.failures:,}",
                show_share(kind.core_seconds / total),
                *(show_time(each[round(q * (len(each) - 1))]) if each else "" for q in (0, 0.5, 0.95, 1)),
                charts.histogram(each, low, high, charts.colour(kind)),
            ]
            for kind, each in durations.items()
        ),
    )
    yield tag("h2", "Requested and used")
    yield _note(
        "Cores used is CPU time over duration. Peak memory is that of the largest process. Blank: not measured."
    )
    yield table(
        ["kind", "requested", ">cores held", ">cores used", ">memory requested", ">peak memory"],
        (
            [
                _named(kind),
                printable(describe_needs(kind.needs)),
                f"{kind.cores or ''}",
                "" if kind.cores_used is None else f"{kind.cores_used:.2f}",
                show_size(kind.needs.memory) if kind.needs.memory else "",
                show_size(kind.peak_memory) if kind.peak_memory else "",
            ]
            for kind in kinds
        ),
    )


def _path(account: Account, chain: list[Link]) -> Iterator[Element]:
    if not chain:
        return
    yield tag("h2", "Critical path")
    yield _note(
        f"The longest chain of dependencies has {show_count(len(chain))}, and ran for {show_time(chain[-1].length)}. "
        "A thin bar is time for which a task was ready."
        + (f" The table has its {_LINKS} longest tasks." if len(chain) > _LINKS else "")
    )
    yield charts.chain(account, chain)
    longest = set(sorted(chain, key=lambda link: link.start - link.end)[:_LINKS])
    yield table(
        [">task", "name", ">ready for", ">ran for"],
        (
            [
                f"{link.id}",
                clipped(account.chronicle.name(link.id), 100),
                show_time(max(0.0, link.start - account.piece_of(link.id).ready)),
                show_time(link.end - link.start),
            ]
            for link in chain
            if link in longest
        ),
    )


def _failures(account: Account, groups: list[Group]) -> Iterator[Element]:
    chronicle = account.chronicle
    if groups or account.causes:
        yield tag("h2", "Failures by cause")
    if account.causes:
        causes = ", ".join(f"{count:,} {cause}" for cause, count in account.causes.most_common())
        yield _note(f"Attempts that did not succeed, with those that were retried: {causes}.")
    for group in groups[:_GROUPS]:
        yield tag(
            "h3", f"{group.cause}: {show_count(group.count)} ", tag("span", group.ids.replace(",", ", "), class_="soft")
        )
        for id, failure in group.examples.values():
            where = f" on {failure.node}" if failure.node else ""
            yield tag("p", f"Task {id} ({clipped(chronicle.name(id), 100)}){where}: {clipped(failure.detail, 300)}")
            if lines := last_lines(failure.stderr, 8):
                yield tag("pre", "\n".join(lines))
    if others := sum(group.count for group in groups[_GROUPS:]):
        yield _note(f"{show_count(others)} failed in other ways.")


def _pilots(chronicle: Timeline) -> Iterator[Element]:
    if pilots := list(chronicle.history.pilots.values())[-100:]:
        yield tag("h2", "Pilots")
        fields = "name", "spec", "job", "state", "detail"
        yield table(fields, ([clipped(pilot.describe()[field], 300) for field in fields] for pilot in pilots))
