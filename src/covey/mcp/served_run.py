"""Finds the run that the MCP server serves, or starts one when the server is first given work."""

import os
import threading

from covey.client.connection import Connection
from covey.client.ensemble import Ensemble, connect
from covey.model.client_messages import Closed, Wait
from covey.model.errors import InputError, RunError
from covey.store.run_directory import RunConfig, RunDir


class ServedRun:
    """The server's run. One that it starts ends with the server, unless its configuration makes it a standing run.

    Tools call this from several threads.
    """

    def __init__(self, dir: str | None, config: RunConfig) -> None:
        self._dir = os.path.abspath(dir) if dir else None
        self._config = config
        self._lock = threading.RLock()
        self._run = _find_existing_run(dir)
        self._owner_connection: Connection | None = None  # Only a run that this has started has one.
        self._ensemble: Ensemble | None = None
        self._ensemble_incarnation = 0  # The ensemble is connected to this incarnation of the root.

    @property
    def exists(self) -> bool:
        return self._run is not None

    @property
    def run(self) -> RunDir:
        if self._run is None:
            raise InputError("there are no tasks yet; the run starts when the first is submitted")
        return self._run

    def start(self) -> RunDir:
        """Return the run, after starting it if there is none yet."""
        with self._lock:
            if self._run is None:
                run = RunDir.create(self._dir, self._config)
                self._owner_connection = Connection.start(run, attached=not self._config.standing)
                self._owner_connection.send(Wait(1, []))  # A root that is up answers this at once.
                reply = self._owner_connection.receive()[-1]
                if isinstance(reply, Closed):
                    raise RunError(f"the run in {run.path} did not start: {reply.reason}")
                self._run = run
            return self._run

    def ensemble(self) -> Ensemble:
        """Return an ensemble that is connected to the run, and a new one if the run has been resumed since."""
        with self._lock:
            run = self.start()
            incarnation, _ = run.live_root()
            if self._ensemble is None or self._ensemble_incarnation != incarnation:
                self._ensemble = connect(run.path)
                self._ensemble_incarnation = incarnation
            return self._ensemble

    def close(self) -> None:
        if self._ensemble:
            self._ensemble._submitter.session.stop()
        if self._owner_connection:
            self._owner_connection.close()


def _find_existing_run(dir: str | None) -> RunDir | None:
    """Return the run in `dir` unless that is missing or empty. Without `dir`, return the newest run if it is live."""
    if dir:
        is_unused = not os.path.exists(dir) or (os.path.isdir(dir) and not os.listdir(dir))
        return None if is_unused else RunDir.find(dir)
    try:
        newest = RunDir.find(None)
        _, root = newest.live_root()
    except InputError:
        return None
    return newest if root else None
