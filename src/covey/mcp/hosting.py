"""The run that a server serves: one that is there, or one that it starts when it is first given work."""

import os
import threading
from contextlib import suppress

from covey.client.connection import Connection
from covey.client.ensemble import Ensemble, connect
from covey.model.client_messages import Closed, Wait
from covey.model.errors import InputError, RunError
from covey.store.run_directory import RunConfig, RunDir


class Host:
    def __init__(self, dir: str | None, setup: RunConfig) -> None:
        """A standing run outlives the server."""
        self._dir, self._setup = dir and os.path.abspath(dir), setup
        self._lock = threading.RLock()
        self._run: RunDir | None = None
        self._owner: Connection | None = None
        self._ensemble: Ensemble | None = None
        self._incarnation = 0
        if dir and os.path.exists(dir) and (not os.path.isdir(dir) or os.listdir(dir)):
            self._run = RunDir.find(dir)
        elif not dir:
            with suppress(InputError):
                newest = RunDir.find(None)
                self._run = newest if newest.live_root()[1] else None

    @property
    def exists(self) -> bool:
        return self._run is not None

    @property
    def run(self) -> RunDir:
        if self._run is None:
            raise InputError("there are no tasks yet; the run starts when the first is submitted")
        return self._run

    def start(self) -> RunDir:
        with self._lock:
            if self._run is None:
                run = RunDir.create(self._dir, self._setup)
                self._owner = Connection.start(run, attached=not self._setup.standing)
                self._owner.send(Wait(1, []))
                if isinstance(reply := self._owner.receive()[-1], Closed):
                    raise RunError(f"the run in {run.path} did not start: {reply.reason}")
                self._run = run
            return self._run

    def ensemble(self) -> Ensemble:
        with self._lock:
            run = self.start()
            if self._ensemble is None or self._incarnation != run.live_root()[0]:  # It may have been resumed.
                self._incarnation, self._ensemble = run.live_root()[0], connect(run.path)
            return self._ensemble

    def close(self) -> None:
        if self._ensemble:
            self._ensemble._submitter.session.stop()
        if self._owner:
            self._owner.close()
