"""This module simulates the run's one client, which pays for what it submits and for each result that it takes in."""

import math
from collections.abc import Callable

from msgspec.structs import replace

from covey.core import events as e
from covey.model import client_messages as r
from covey.model.errors import InputError
from covey.model.id_masks import unpack_mask
from covey.model.task_spec import Context, Submission
from covey.sim.timed_process import Platform

_CLIENT = 0
_TASKS_PER_REQUEST = 10_000


class TimedClient:
    """Submits a workload through `post`, and is busy until `busy_until` with the replies that it has had."""

    def __init__(self, platform: Platform, post: Callable[[float, e.Event], None]) -> None:
        self.busy_until = 0.0
        self._clock = platform.clock
        self._costs = platform.costs
        self._cpus = platform.cpus
        self._post = post

    def submit(self, submissions: list[Submission]) -> None:
        for key in {each.template.context for each in submissions}:
            self._request(self._clock.now, r.DefineContext(Context(key, b"/", {})))
        if any(each.template.timeout or each.template.stall for each in submissions):
            submissions = [_without_time_limits(each) for each in submissions]
        has_dependencies = any(each.after or each.template.when for each in submissions)
        self._submit_from(submissions, 0, math.inf if has_dependencies else _TASKS_PER_REQUEST)

    def on_replies(self, replies: list[r.Reply], time: float) -> None:
        messages = results = 0
        for reply in replies:
            if isinstance(reply, r.Refused):
                raise InputError(reply.reason)
            if isinstance(reply, r.Results):
                messages += 1
                results += reply.end - reply.first
            elif isinstance(reply, r.BulkResults):
                messages += 1
                results += unpack_mask(reply.done).bit_count()
        if messages:
            seconds = messages * self._costs.client_reply + results * self._costs.client_result
            self._request(self._spend(time, seconds), r.Seen(messages))

    def _submit_from(self, submissions: list[Submission], first: int, most_tasks: float) -> None:
        """Prepare one request and send it, and then go on with the next."""
        end = first
        listed = 0  # An array counts as one, since its tasks are not listed.
        while end < len(submissions) and listed < most_tasks:
            listed += len(submissions[end].args or ()) or 1
            end += 1
        sent_at = self._spend(self._clock.now, (end - first) * self._costs.block + listed * self._costs.client_argument)
        self._request(sent_at, r.Submit(submissions[first:end]))
        if end < len(submissions):
            self._clock.at(sent_at, self._submit_from, submissions, end, most_tasks)
        else:
            self._request(sent_at, r.Close(when_done=True))

    def _spend(self, time: float, seconds: float) -> float:
        """Return when the client has done this much more work, which it cannot begin before `time`."""
        if self._cpus:
            self._cpus.spend(time, seconds, lambda end: None)
        self.busy_until = max(self.busy_until, time) + seconds
        return self.busy_until

    def _request(self, time: float, request: r.Request) -> None:
        self._post(time, e.ClientSent(_CLIENT, [request]))


def _without_time_limits(submission: Submission) -> Submission:
    """Return a submission whose tasks are never killed, which the simulated executors could not do."""
    return replace(submission, template=replace(submission.template, timeout=None, stall=None))
