"""Starting a root, and staying with it to the end or leaving it to itself."""

from contextlib import closing, suppress
from time import monotonic

from covey.cli.display.progress import Progress, show_counts
from covey.cli.requests import ask, hear
from covey.cli.terminal import emit, say, show_path
from covey.client.connection import Connection
from covey.model.client_messages import Closed, Request
from covey.model.errors import RunError
from covey.model.nodes import ROOT
from covey.model.units import show_duration
from covey.store.run_directory import RunDir


def detach(run: RunDir, *requests: Request) -> int:
    if run.setup().batch:
        return _queue(run, *requests)
    with closing(Connection.start(run, attached=False)) as connection:
        ask(connection, *requests)
    emit([run.path])
    return 0


def _queue(run: RunDir, *requests: Request) -> int:
    from covey.client.job_chain import JobChain

    chain = JobChain(run)
    if chain.review():
        raise RunError(
            f"{show_path(run.path)} has a batch job already; see `covey status`, or end it with `covey stop`"
        )
    with closing(Connection.start(run, "parked", attached=True)) as connection:
        ask(connection, *requests)
        hear(connection)
    if run.has_work():
        say(f"Queued as job {chain.begin()}. Follow it with `covey status` or `covey wait`.")
        emit([run.path])
        return 0
    from covey.cli.display.summary import give_verdict

    return give_verdict(run, [], "")


def attend(run: RunDir, *requests: Request) -> int:
    """The requests must close the run. However this process ends, the run ends with it."""
    if run.setup().batch:
        return _queue(run, *requests)
    start, ending = monotonic(), None
    with closing(Connection.start(run, attached=True)) as connection, suppress(KeyboardInterrupt):
        ask(connection, *requests)
        say(f"Running in {show_path(run.path)}; `covey logs` prints the tasks' output.")
        ending = see_out(connection)
    return conclude(run, ending, start)


def see_out(connection: Connection) -> Closed:
    with closing(Progress(connection.run)) as progress:
        ending = hear(connection, progress.tick)
    assert isinstance(ending, Closed)
    return ending


def conclude(run: RunDir, ending: Closed | None, start: float) -> int:
    """Say how the run has ended, and give the exit status. With no `ending`, it was interrupted."""
    tally = run.tally(run.latest(ROOT)[0])
    if ending and tally and tally.state == "done" and (tally.done or tally.reused):
        say(f"{show_counts(tally)} in {show_duration(monotonic() - start)}")
        return 0
    from covey.cli.display.summary import give_verdict

    status = give_verdict(run, [], ending.reason if ending else "it was interrupted")
    return status if ending else 130
