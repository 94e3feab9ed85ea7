"""Stop a run, and wait until its processes have gone. Running tasks are killed,
and `covey resume` runs them again.

examples:
  covey stop
  covey wait; covey stop
"""

import time
from argparse import Namespace
from contextlib import closing

from covey.cli.parsing import Parser
from covey.cli.requests import hear, open_if_live
from covey.cli.terminal import say, show_count, show_path
from covey.model.client_messages import Close
from covey.runtime.child_processes import end_local_nodes
from covey.store.run_directory import RunDir
from covey.store.run_reader import read_tally


def configure(parser: Parser) -> None:
    pass


def perform(args: Namespace) -> int:
    run = RunDir.find(args.dir)
    if run.is_chained:
        from covey.client.job_chain import JobChain

        JobChain(run).end("it was stopped", spare_running=run.live_root()[1] is not None)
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
        from covey.sites.batch_jobs import cancel

        for pilot in pilots:  # A root that has died could not.
            cancel(pilot.spec, pilot.job)
    if waiting := read_tally(run).waiting:
        say(f"Stopped with {show_count(waiting)} to run. Go on with: covey resume --dir {show_path(run.path)}")
    return 0
