"""Asking a root something, and waiting for what it says."""

import itertools
from collections.abc import Callable

from covey.cli.terminal import say
from covey.client.connection import Connection
from covey.model.client_messages import Accepted, Answer, Closed, Notice, Refused, Request, Wait
from covey.model.errors import InputError, RunError
from covey.store.run_directory import RunDir

next_serial = itertools.count(1).__next__
PING = Wait(next_serial(), [])
"""Answered at once, so it shows that a root is up."""


def open_if_live(run: RunDir) -> Connection | None:
    try:
        return Connection.open(run)
    except RunError:
        if run.live_root()[1] and not run.has_ended():
            raise
        return None


def open_to_change(run: RunDir) -> Connection:
    """Between the batch jobs of a chain, a root without nodes is started, to keep the journal."""
    if run.is_chained:
        return open_if_live(run) or Connection.start(run, "parked", "as-is", attached=True)
    return Connection.open(run)


def hear(connection: Connection, tick: Callable[[], float | None] = lambda: None) -> Accepted | Answer | Closed:
    """The reply to the one open request, or the end of the run. `tick` says how soon to call it again."""
    while True:
        for reply in connection.receive(tick()):
            if isinstance(reply, Refused):
                raise InputError(reply.reason)
            if isinstance(reply, Notice):
                say(f"covey: {reply.text}")
            if isinstance(reply, Accepted | Answer | Closed):
                return reply


def ask(connection: Connection, *requests: Request) -> Accepted | Answer:
    """For requests of which one has a reply, and that are of no use unless it comes."""
    connection.send(*requests)
    reply = hear(connection)
    if isinstance(reply, Closed):
        path, reason = connection.run.path, reply.reason or "it has just ended"
        raise RunError(reason if reason.startswith(path) else f"{path} is not running: {reason}")
    return reply
