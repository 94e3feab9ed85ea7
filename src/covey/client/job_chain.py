"""A run whose root lives in batch jobs, each of which queues the next before it starts work.

The folder `batch` has a file for each job, with its id once that is known, and the file `over` when none is to come.
"""

import os
import sys
import time
from contextlib import closing, suppress

from covey.client.connection import Connection
from covey.core.root.pilots import POLL, TRIES
from covey.model.client_messages import Close, Closed
from covey.model.errors import InputError, RunError
from covey.model.nodes import ROOT
from covey.runtime.node_config import check_protocol, remote_command
from covey.sites import batch_jobs as jobs
from covey.store.run_directory import PULSE, RunDir


class JobChain:
    def __init__(self, run: RunDir) -> None:
        self._run, self._spec = run, run.setup().batch or ""
        self._reviewed, self._queued = -POLL, ""  # when, and what the batch system said then

    def _read(self, name: object) -> str:
        with suppress(FileNotFoundError), open(self._run / f"batch/{name}") as file:
            return file.read()
        return ""

    def _write(self, name: object, text: str) -> None:
        with open(self._run / f"batch/{name}", "w") as file:
            file.write(text)

    def _last(self) -> int:
        return max((int(name) for name in os.listdir(self._run / "batch") if name.isdecimal()), default=0)

    def _job(self, number: int) -> str | None:
        return self._read(number) or jobs.find(self._spec, jobs.job_name(self._run, f"b{number}"))

    def _submit(self, number: int, after: str | None) -> str:
        self._write(number, "")
        words = remote_command("covey.stored:run_chained_job", self._run.path, str(number))
        name, log = jobs.job_name(self._run, f"b{number}"), self._run / f"batch/{number}.log"
        self._write(number, job := jobs.submit(self._spec, name, words, log, after=after))
        return job

    # From outside.

    def begin(self) -> str:
        os.makedirs(self._run / "batch", exist_ok=True)
        self._write("barren", "")
        with suppress(FileNotFoundError):
            os.unlink(self._run / "batch/over")
        try:
            return self._submit(self._last() + 1, None)
        except (InputError, RunError) as error:
            self._write("over", str(error))
            raise

    def end(self, reason: str, spare_running: bool = False) -> None:
        """A job that is running ends by itself once its root has."""
        self._write("over", reason)
        last = self._last()
        for number in range(last, max(0, last - (1 if spare_running else 2)), -1):
            with suppress(RunError):  # One that starts all the same finds the chain over.
                if job := self._job(number):
                    jobs.cancel(self._spec, job)

    def reason(self) -> str:
        return self._read("over")

    def review(self) -> bool:
        """Tell whether the run goes on. A job that has failed before it got as far as covey could not say so."""
        self._queued = ""
        if self._run.is_chained and not self._run.live_root()[1] and (id := self._read(number := self._last())):
            job, self._reviewed = jobs.poll({id: self._spec}).get(id), time.monotonic()
            if job and job.state == "queued":
                self._queued = f"batch job {id.partition(' ')[0]}, which is queued{job.detail and f': {job.detail}'}"
            if job and job.state == "ended" and number == self._last() and self._run.is_chained:
                detail = jobs.describe(job, self._run / f"batch/{number}.log").detail
                self._write("over", f"job {id} has ended: {detail}")
        return self._run.is_chained

    def awaited(self) -> str:
        """The job that is to take the run up, while none has it. Few of these calls reach the batch system."""
        if self._run.live_root()[1]:
            self._queued = ""
            return ""
        goes_on = self.review() if time.monotonic() > self._reviewed + POLL else self._run.is_chained
        return (self._queued or "its next batch job") if goes_on else ""

    def await_root(self) -> None:
        """Or the end of the chain."""
        gap, due = 1.0, time.monotonic() + 1
        while self._run.is_chained and not self._run.live_root()[1]:
            time.sleep(0.2)
            if time.monotonic() > due and self.review():
                gap = min(2 * gap, POLL)
                due = time.monotonic() + gap

    # In a job.

    def serve(self, number: int) -> None:
        run = self._run
        if len(barren := self._read("barren")) >= TRIES:
            self._write("over", f"{TRIES} jobs in a row got nothing done; see {run / 'batch'}")
            return
        self._write("barren", barren + "x")
        try:
            self._submit(number + 1, self._job(number))
        except (InputError, RunError) as error:
            self._write("over", f"the next job could not be queued: {error}")
            print(f"covey: {self.reason()}", file=sys.stderr)
        deadline = time.monotonic() + 7 * PULSE  # by when a root that died on another host counts as dead
        while run.live_root()[1] and time.monotonic() < deadline:
            time.sleep(0.2)
        before, worked = run.tally(run.latest(ROOT)[0]), False
        with closing(Connection.start(run, "as-is", attached=True)) as connection:
            connection.send(Close(when_done=True))
            reply = None
            while not isinstance(reply, Closed):
                reply = next(reversed(connection.receive(1)), None)
                # A task that has only run may have got as far as a checkpoint.
                tally = None if worked else run.tally(run.latest(ROOT)[0])
                if tally and (tally.running or (before and tally.waiting < before.waiting)):
                    worked = True
                    self._write("barren", "")
        print(f"covey: {reply.reason or 'the run has ended'}", file=sys.stderr)
        if not run.has_work():
            self.end("", spare_running=True)


def main() -> None:
    protocol, path, number = sys.argv[1:]
    check_protocol(protocol)
    run = RunDir(path)
    try:
        if run.is_chained:
            JobChain(run).serve(int(number))
    except (InputError, RunError) as error:
        sys.exit(f"covey: {error}")
