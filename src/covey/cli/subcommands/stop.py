"""Stop a run, and wait until its processes have gone. Running tasks are killed,
and `covey resume` runs them again.

examples:
  covey stop
  covey wait; covey stop
"""

import time
from argparse import Namespace
from contextlib import closing

from covey.cli.exchanges import hear, open_if_live
from covey.cli.parsing import Parser
from covey.cli.terminal import say, show_count, show_path
from covey.model.requests import Close
from covey.runtime.offspring import end_local_nodes
from covey.store.archive import read_tally
from covey.store.rundir import RunDir


def configure(parser: Parser) -> None:
    pass


def perform(args: Namespace) -> int:
    run = RunDir.find(args.dir)
    if run.is_chained:
        from covey.client.chain import Chain

        Chain(run).end("it was stopped", spare_running=run.live_root()[1] is not None)
    incarnation, root = run.live_root()
    if connection := open_if_live(run):
        with closing(connection):
            connection.send(Close(when_done=False))
            hear(connection)
    while root and run.live_root() == (incarnation, root):
        time.sleep(0.01)
    if not run.has_ended() and not run.live_root()[1]:
        end_local_nodes(run)  # Those of a root that has died work on for a while.
    if not run.live_root()[1] and (pilots := [p for p in run.pilots() if p.job and p.state in ("queued", "running")]):
        from covey.runtime.jobs import cancel

        for pilot in pilots:  # A root that has died could not.
            cancel(pilot.spec, pilot.job)
    if waiting := read_tally(run).waiting:
        say(f"Stopped with {show_count(waiting)} to run. Go on with: covey resume --dir {show_path(run.path)}")
    return 0
