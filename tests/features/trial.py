"""What a check works with: it submits probes in one way of executing, and watches what they do."""

import fcntl
import json
import shlex
import tempfile
import threading
import time
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from pathlib import Path

from support import read_json

import covey
from covey.model.value_refs import extent_of
from features import probe


class Trial:
    """One check's use of a shared run, for one kind of task: functions or commands."""

    def __init__(self, run, way, kind, timeout):
        self.run = run
        self.way = way
        self.nodes = way.nodes
        self.kind = kind
        self.timeout = timeout  # No wait is longer, so a task that waits for ever fails its check.
        self.folder = new_folder(run.reports)
        self.futures = []
        self._calls = []  # Each future's options, and the function that has submitted it.

    def new_path(self, name):
        """Return a path below the working directory that no other trial uses."""
        return Path(f"{self.folder.name}-{name}")

    def task(self, program=None, **arguments):
        """Return a task that is yet to be submitted. The arguments are those of `probe.probe`."""
        # A small result is kept whatever `keep` says.
        return Task(self, program or (probe.probe if self.way.options.get("keep", True) else probe.large), arguments)

    def submit(self, **options):
        """Submit a task that ends at once."""
        return self.task().submit(**options)

    def line(self, line, **options):
        """Run a shell line, and return its exception, or None."""
        if self.way.has_files:
            options["inputs"] = [probe.__file__]
        if self.way.is_long_lived:
            line += f" && exec {shlex.join(self.argv(probe.probe, self.folder, {}))}"
        return self.command(self.with_options_of_way(options), line).exception(self.timeout)

    def with_options_of_way(self, options):
        """Return the way's options, and these over them. The `setup` lines of both run."""
        own = {"site": self.way.site, **self.way.options, **self.way.software()}
        lines = [line for each in (own, options) if "setup" in each for line in _as_list(each["setup"])]
        return own | options | ({"setup": lines} if lines else {})

    def argv(self, program, folder, arguments, in_image=False):
        """Return the command that runs a probe. An image has a Python of its own, and may not see the run's."""
        python = "/usr/local/bin/python3" if in_image else self.run.python
        flags = "-I" if arguments.get("mpi") else "-IS"
        port = ["{port}"] if self.way.is_long_lived else []
        return [python, flags, self.run.probe, program.__name__, str(folder), json.dumps(arguments), *port]

    def command(self, options, command):
        """Submit a command, or start it as a service. Return its task's future."""
        if not self.way.is_long_lived:
            return self._call(options, lambda view: view.command(command))

        def start(view):
            service = view.service(command)
            return self._end_when_done(service, service, service.id)

        return self._call(options, start)

    def function(self, options, program, folder, arguments):
        """Submit a function, or have an actor run it as it is made. Return its task's future."""
        if not self.way.is_long_lived:
            return self._call(options, lambda view: view.submit(program, folder, **arguments))

        def start(view):
            actor = view.actor(probe.Actor, program, folder, **arguments)
            return self._end_when_done(actor, actor.result(), actor._addresses[0].id)

        return self._call(options, start)

    def _call(self, options, submit):
        future = submit(self.run.ensemble.options(**options))
        self.futures.append(future)
        self._calls.append((options, submit))
        return future

    def _end_when_done(self, long_lived, answer, id):
        """End an actor or a service once it has answered, which is a success. Return its task's future."""
        ensemble = self.run.ensemble

        def end():
            with suppress(CancelledError):
                answer.exception()
            with suppress(covey.RunError):
                ensemble.cancel(long_lived)

        threading.Thread(target=end, daemon=True).start()
        return ensemble.future(id)

    def replay(self):
        """Make every call again as a new driver, and assert that each gets its task, and that no probe runs.

        Only a result that was not kept has gone with the last driver, and is made again. A spare or a surplus copy
        may still report while it is being killed, so for their tasks only the ids and the outcomes are compared.
        """
        reports = set(self.folder.rglob("*.json"))
        self.run.reconnect(as_driver=True)
        again = {}
        for earlier, (options, submit) in zip(self.futures, self._calls, strict=True):
            options = {name: again[each] if isinstance(each, Future) else each for name, each in options.items()}
            future = again[earlier] = submit(self.run.ensemble.options(**options))
            self.until(future.done, f"the end of task {future.id}")
            assert _outcome(future) == _outcome(earlier)
            assert (future.id == earlier.id) == (_outcome(earlier) != "unfit")  # Such a task is tried anew.
        if any(options.get("spares") or (options.get("replicas") or 1) > 1 for options, _ in self._calls):
            return
        if self.kind == "command" or all(options.get("keep", True) for options, _ in self._calls):
            assert set(self.folder.rglob("*.json")) == reports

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
        return {row["id"]: row for row in read_json("tasks", "--dir", self.run.ensemble.dir, *filters)}

    def until(self, condition, what):
        deadline = time.monotonic() + self.timeout
        while not condition():
            assert time.monotonic() < deadline and not self.run.stopped, f"still waiting for {what}"
            time.sleep(0.02)

    def close(self):
        """Cancel what is left, so that the next check finds the nodes free."""
        if unfinished := [future for future in self.futures if not future.done()]:
            self.run.ensemble.cancel(*unfinished)


def new_folder(parent):
    """Return a folder to which any user may write, since some batch systems run tasks as another."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    folder.chmod(0o777)
    return folder


def _as_list(lines):
    return [lines] if isinstance(lines, str) else lines


def _outcome(future):
    if future.cancelled():
        return "cancelled"
    if error := future.exception():
        return getattr(error, "cause", None) or repr(error)
    results = future.result() if isinstance(future.result(), list) else [future.result()]
    return [getattr(result, "stdout", result) for result in results]


class Task:
    """A probe, and what its processes have reported. It may be submitted more than once."""

    def __init__(self, trial, program, arguments):
        self._trial = trial
        self._program = program
        self._arguments = arguments
        self.folder = new_folder(trial.folder)
        self.future = None
        self._options = {}

    def submit(self, **options):
        """Submit it with the way's options, and these over them."""
        trial = self._trial
        self._options = trial.with_options_of_way(options)
        arguments = dict(self._arguments)
        if trial.way.has_files:
            self._declare_files(arguments)
        if self._options.get("executor") == "thread":
            # Stopping a thread stops its process. Tasks whose `env` differs share none, so checks stay apart.
            self._options["env"] = self._options.get("env", {}) | {"PROBE_TRIAL": trial.folder.name}
        if trial.kind == "function":
            self.future = trial.function(self._options, self._program, str(self.folder), arguments)
        else:
            argv = trial.argv(self._program, self.folder, arguments, in_image="container" in self._options)
            self.future = trial.command(self._options, argv)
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

    def cancel(self):
        self._trial.run.ensemble.cancel(self.future)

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
            assert (report["env"].get("PLACE") == "image") == ("container" in options), "`container` was ignored"
            if "python" in options and "container" not in options:
                assert report["env"]["VIRTUAL_ENV"] == str(options["python"]), "`python` was ignored"
        if options.get("keep") is False and self._program is probe.large:
            assert not extent_of(self.future._value).digest, "`keep` was ignored"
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
