"""Choosing tasks by state, cause, name, tag and node."""

import re
from collections.abc import Callable, Iterator, Sequence
from fnmatch import translate
from typing import get_args

from covey.model.errors import InputError, unknown
from covey.model.id_ranges import RangeMap, merge_spans
from covey.model.task_ids import existing
from covey.model.task_spec import Cause, Command, Span
from covey.report.counts import STATES
from covey.report.timeline import Timeline
from covey.store.run_reader import TaskRow

_CAUSES = [cause for cause in get_args(Cause) if cause not in ("cancelled", "halted")]


def _matcher(patterns: Sequence[str]) -> Callable[[str], object]:
    """Only `*` and `?` are special, since the names of a sweep's tasks have brackets."""
    return re.compile("|".join(translate(pattern.replace("[", "[[]")) for pattern in patterns)).match


class Selection:
    """A task must pass every filter that is given, by matching any of its values.

    Whole spans of ids are ruled out before any row is made, so that ten failures are quickly found among millions.
    """

    def __init__(
        self,
        states: Sequence[str] = (),
        causes: Sequence[str] = (),
        names: Sequence[str] = (),
        tags: Sequence[str] = (),
        nodes: Sequence[str] = (),
    ) -> None:
        for kind, words, known in ("state", states, STATES), ("cause", causes, _CAUSES):
            for word in words:
                if word not in known:
                    raise InputError(unknown(kind, word, known))
        self._states, self._causes, self._tags = set(states), set(causes), set(tags)
        self._name = _matcher(names) if names else None
        self._node = _matcher(nodes) if nodes else None

    def rows(self, chronicle: Timeline, spans: list[Span]) -> Iterator[TaskRow]:
        spans = existing(spans, chronicle.history.next_id)
        if self._states or self._causes:
            spans = _common(spans, self._by_outcome(chronicle))
        if self._node:
            nodes = {life.node for life in chronicle.lives.values() if self._node(life.node)}
            stretches = (*chronicle.finished, *chronicle.unfinished())
            spans = _common(spans, [(each.first, each.end) for each in stretches if each.life.node in nodes])
        return self._rows(chronicle, spans)

    def _by_outcome(self, chronicle: Timeline) -> list[Span]:
        history, states = chronicle.history, {"failed"} if self._causes else self._states
        bad, good = bool(states & {"failed", "cancelled"}), bool(states & {"done", "reused"})
        spans = [(first, end) for first, end, record in history.ended if good or (bad and record.failure)]
        if "waiting" in states:
            spans += history.ended.gaps(1, history.next_id)
        if "running" in states:
            spans += [(first, end) for first, end, _ in history.running]
            spans += [(id, id + 1) for id in history.pasts]
        return spans

    def _rows(self, chronicle: Timeline, spans: list[Span]) -> Iterator[TaskRow]:
        for first, end, (block, _) in (part for span in spans for part in chronicle.history.submitted.get(*span)):
            template, work = block.template, block.template.work
            if self._tags and self._tags.isdisjoint(template.tags):
                continue
            name = None if self._name and template.name and self._name(template.name) else self._name
            if name and not isinstance(work, Command) and not name(template.name or work.name):
                continue
            for row in chronicle.archive.rows(first, end, chronicle.live):
                if (
                    (not self._states or row.state in self._states)
                    and (not self._causes or row.cause in self._causes)
                    and (not name or name(row.name))
                    and (not self._node or self._node(row.node or ""))
                ):
                    yield row


def _common(spans: list[Span], others: list[Span]) -> list[Span]:
    kept: RangeMap[None] = RangeMap()
    for first, end in merge_spans(others):
        kept.put(first, end, None)
    return [(first, end) for span in spans for first, end, _ in kept.get(*span)]
