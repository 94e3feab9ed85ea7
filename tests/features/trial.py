"""What a check works with: it submits probes in one way of executing, and watches what they do."""

import fcntl
import json
import sys
import tempfile
import time
from pathlib import Path

from support import covey as cli

import covey
from features import probe


class Trial:
    """One check's use of a shared run, for one kind of task: functions or commands."""

    def __init__(self, run, kind, timeout):
        self.run = run
        self.way = run.way
        self.kind = kind
        self.timeout = timeout  # No wait is longer, so a task that waits for ever fails its check.
        self.folder = Path(tempfile.mkdtemp(dir=run.reports))
        self.futures = []

    def new_path(self, name):
        """Return a path below the working directory that no other trial uses."""
        return Path(f"{self.folder.name}-{name}")

    def task(self, program=probe.probe, **arguments):
        """Return a task that is yet to be submitted. The arguments are those of `probe.probe`."""
        return Task(self, program, arguments)

    def submit(self, **options):
        """Submit a task that ends at once."""
        return self.task().submit(**options)

    def line(self, line, **options):
        """Run a shell line, and return its exception, or None."""
        if self.way.has_files:
            options["inputs"] = [probe.__file__]
        future = self.run.ensemble.options(site=self.way.site, **self.way.options, **options).command(line)
        self.futures.append(future)
        return future.exception(self.timeout)

    def hold(self, **options):
        """Submit a task that runs until it is released, and wait until all its processes have started."""
        task = self.task(hold=True).submit(**options)
        task.await_processes(self.way.ranks * self.way.copies)
        return task

    def assert_waiting(self, task):
        """Assert that the task has not started by the time that a later one has been through the same nodes."""
        self.let_scheduler_act()
        assert not task.reports(), "the task has started"
        assert not task.future.done()

    def let_scheduler_act(self):
        """Run a task from start to end, so that what could start has had its chance. This cannot fail a sound run."""
        self.submit(priority=1000).succeeds()

    def listing(self, *filters):
        """Return the rows of `covey tasks`, by id."""
        printed = cli("tasks", "--dir", self.run.ensemble.dir, "--json", *filters).stdout
        return {row["id"]: row for row in map(json.loads, printed.splitlines())}

    def until(self, condition, what):
        deadline = time.monotonic() + self.timeout
        while not condition():
            assert time.monotonic() < deadline and not self.run.stopped, f"still waiting for {what}"
            time.sleep(0.02)

    def close(self):
        """Cancel what is left, so that the next check finds the nodes free."""
        if unfinished := [future for future in self.futures if not future.done()]:
            self.run.ensemble.cancel(*unfinished)


class Task:
    """A probe, and what its processes have reported. It may be submitted more than once."""

    def __init__(self, trial, program, arguments):
        self._trial = trial
        self._program = program
        self._arguments = arguments
        self.folder = Path(tempfile.mkdtemp(dir=trial.folder))
        self.future = None
        self._options = {}

    def submit(self, **options):
        """Submit it with the way's options, and these over them."""
        trial = self._trial
        self._options = {"site": trial.way.site, **trial.way.options, **options}
        arguments = dict(self._arguments)
        if trial.way.has_files:
            self._declare_files(arguments)
        view = trial.run.ensemble.options(**self._options)
        if self._options.get("executor") == "thread":
            # Stopping a thread stops its process. Tasks whose `env` differs share none, so checks stay apart.
            view = view.options(env={"PROBE_TRIAL": trial.folder.name})
        if trial.kind == "function":
            self.future = view.submit(self._program, str(self.folder), **arguments)
        else:
            argv = [sys.executable, "-I", probe.__file__, self._program.__name__, self.folder, json.dumps(arguments)]
            self.future = view.command(argv)
        trial.futures.append(self.future)
        return self

    def _declare_files(self, arguments):
        """Give the task one more input and one more output."""
        directory = Path(self._options.get("cwd", "."))
        source = f"{self.folder.name}.in"
        target = f"{self.folder.name}.out"
        (directory / source).write_text("an input")
        self._options["inputs"] = [*self._options.get("inputs", ()), source]
        self._options["outputs"] = [*self._options.get("outputs", ()), target]
        arguments["writes"] = [*arguments.get("writes", ()), target]

    def reports(self):
        """Return what each process has seen as it started, the earliest first."""
        reports = [json.loads(path.read_text()) for path in self.folder.glob("*.json")]
        return sorted(reports, key=lambda report: report["time"])

    def warnings(self):
        """Return how many of its processes have had the signal that they listen for."""
        return len(list(self.folder.glob("*.warned")))

    def await_processes(self, count):
        self._trial.until(lambda: len(self.reports()) >= count or self.future.done(), f"{count} processes")
        assert not self.future.done(), f"the task has ended: {self.future.exception()!r}"
        return self.reports()

    def release(self):
        (self.folder / "released").touch()
        return self

    def error(self):
        """Wait for the task's end, and return its exception, or None."""
        self._trial.until(self.future.done, f"the end of task {self.future.id}")
        return self.future.exception()

    def succeeds(self):
        """Assert that it succeeds, and that it has run in the way that it should. Return its reports."""
        assert self.error() is None
        reports = self.reports()
        assert reports, "it has never run"
        options = self._options
        for report in reports:
            assert (report["node"] == self._trial.run.own_node) == (options["site"] == "local")
            assert (report["rank"] is not None) == bool(options.get("ranks")), "`ranks` was ignored"
            if self._trial.kind == "function":
                assert report["on_thread"] == (options.get("executor") == "thread"), "`executor` was ignored"
        return reports

    def fails(self, cause):
        """Assert that it fails with this cause, and that all its processes go."""
        error = self.error()
        assert isinstance(error, covey.TaskFailed), repr(error)
        assert error.cause == cause, error
        self._trial.until(self._has_no_process, "its processes to go")
        return error

    def _has_no_process(self):
        with open(self.folder / "alive", "a") as alive:
            try:
                fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        return True
