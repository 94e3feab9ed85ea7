"""The report's sections on actors and services with their load, and on the progress that tasks have published."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

from covey.model.display_text import clipped
from covey.model.task_notes import Load, Progress, Serving
from covey.report.html_elements import table, tag
from covey.report.number_formats import show_share, show_time
from covey.report.timeline import Timeline

_MOST_ROWS = 100


def long_lived_section(timeline: Timeline) -> Iterator[Element]:
    """Yield the report's table of actors and services, with a row for each attempt that has served."""
    rows = []
    for attempt in sorted(timeline.all_attempts(), key=lambda each: (each.first, each.epoch)) if timeline.notes else ():
        notes = timeline.notes.get((attempt.first, attempt.epoch), {})
        if isinstance(serving := notes.get(Serving), Serving):
            role = timeline.needs(attempt.first).role
            seconds = attempt.ends[-1] - attempt.start
            load = notes.get(Load)
            load = load if isinstance(load, Load) else Load(0)
            use = (f"{load.calls:,}", show_share(load.busy / (seconds or 1)), "")
            if role == "service":
                use = ("", "", serving.address)
            name = clipped(timeline.name(attempt.first), 60)
            rows.append([str(attempt.first), role, name, attempt.incarnation.node, show_time(seconds), *use])
    if rows:
        yield tag("h2", "Actors and services")
        yield table((">task", "kind", "name", "node", ">lived", ">calls", ">busy", "address"), rows[:_MOST_ROWS])


def progress_section(timeline: Timeline) -> Iterator[Element]:
    """Yield the report's table of the last progress of the newest tasks that have published any."""
    texts = {
        id: note.text for (id, _), notes in timeline.notes.items() if isinstance(note := notes.get(Progress), Progress)
    }
    if timeline.live and (live := timeline.run.notes()):
        texts |= live.progress
    ids = sorted(id for id in texts if id < timeline.replayed.next_id)[-_MOST_ROWS:]
    if ids:
        yield tag("h2", "Progress")
        rows = ([str(id), clipped(timeline.name(id), 60), clipped(texts[id], 200)] for id in ids)
        yield table((">task", "name", "last value"), rows)
