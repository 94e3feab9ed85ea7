"""Runs the script that is a run's driver, as a child of the root, and starts it again when it crashes.

The script is no task. It must be on the root's host and outlive any node, and it books no core, since it mostly waits.
"""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress

from covey.core.events import Event, ScriptEnded
from covey.model.journal_records import RunCounts
from covey.store import driver_script
from covey.store.driver_script import STREAM_FILES, Script, ScriptStatus
from covey.store.run_directory import RunDir
from covey.system import log, processes
from covey.system.launch_spec import LaunchSpec, python_command, spawn
from covey.system.loop import Loop

MOST_RESTARTS = 100
# A script is given up once it has ended so often in a row while no task was submitted or has ended.
FRUITLESS_ERRORS = 3
FRUITLESS_KILLS = 20  # A signal says less about the script than an error does.

_RESTART_DELAY = 0.2


class ScriptRunner:
    """Starts a script at once, and posts `ScriptEnded` when it has succeeded or has been given up."""

    def __init__(
        self, loop: Loop, run: RunDir, script: Script, is_watched: bool, post: Callable[[Event], None]
    ) -> None:
        """A script that `is_watched` by a user in the foreground is not started again, unless that was asked for."""
        self._loop = loop
        self._run = run
        self._script = script
        self._post = post
        self._restarts_left = script.retries if script.retries is not None else 0 if is_watched else MOST_RESTARTS
        self._fruitless_ends = 0
        self._progress = self._progress_at_last_end = (0, 0)
        self._pid = 0
        self._is_stopped = False
        self._start()

    def note_counts(self, counts: RunCounts) -> None:
        ended = counts.done + counts.reused + counts.failed + counts.cancelled
        self._progress = ended, counts.waiting + counts.running

    def stop(self) -> None:
        """End the script before it hears that the run has stopped, which it would take for an error of its own."""
        self._is_stopped = True
        if self._pid:
            processes.send_signal(-self._pid, signal.SIGTERM)

    def _start(self) -> None:
        if self._is_stopped:
            return
        starter = [*python_command("covey.runtime.root.script_start"), self._run.path, str(os.getpid())]
        argv = [*map(os.fsencode, starter), self._script.cwd, os.fsencode(sys.executable), b"-u", b"--"]
        try:
            with ExitStack() as files:
                stdin = files.enter_context(open(os.devnull)).fileno()
                stdout, stderr = (files.enter_context(open(self._run / name, "ab")) for name in STREAM_FILES.values())
                streams = stdin, stdout.fileno(), stderr.fileno()
                self._pid = spawn(LaunchSpec([*argv, *self._script.argv], dict(os.environb), streams=streams))
        except OSError as error:
            self._end(0, f"could not be started: {error}")
            return
        self._loop.children[self._pid] = self._on_exit
        driver_script.save_status(self._run, ScriptStatus("running", self._pid))

    def _on_exit(self, status: int) -> None:
        pid, self._pid = self._pid, 0
        if self._is_stopped:
            return
        if not status:
            self._end(pid, "")
            return
        processes.send_signal(-pid, signal.SIGKILL)  # What it has started would run beside the next start's.
        detail = processes.describe_exit(status)
        self._fruitless_ends = self._fruitless_ends + 1 if self._progress == self._progress_at_last_end else 1
        self._progress_at_last_end = self._progress
        is_hopeless = self._fruitless_ends >= (FRUITLESS_ERRORS if status > 0 else FRUITLESS_KILLS)
        if not self._restarts_left or (is_hopeless and self._script.retries is None):
            self._end(pid, detail)
            return
        self._restarts_left -= 1
        message = f"the script {detail}, and is started again"
        log.warning(message)
        with suppress(OSError), open(self._run / STREAM_FILES[2], "a") as stderr:
            print(f"covey: {message}", file=stderr)
        self._loop.later(_RESTART_DELAY, self._start)

    def _end(self, pid: int, failure: str) -> None:
        driver_script.save_status(self._run, ScriptStatus("failed" if failure else "done", pid, failure))
        self._post(ScriptEnded(succeeded=not failure))
