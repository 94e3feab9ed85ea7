"""The Ensemble: an executor that owns a run, or is connected to one."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from types import TracebackType
from typing import Any

from covey.client.connection import Connection
from covey.client.executor import OptionsExecutor
from covey.client.futures import TaskFuture
from covey.client.run_config import make_setup, read_offer
from covey.client.session import Session
from covey.model.client_messages import AddPilot, CancelPilots, Wait
from covey.model.errors import InputError
from covey.model.id_ranges import merge_spans
from covey.model.task_spec import Template
from covey.model.tree_messages import KILL, Mark
from covey.model.units import parse_count
from covey.sites.pilot_spec import Pilot
from covey.store.run_directory import RunConfig, RunDir
from covey.stored import stored_name

_sessions: set[Session] = set()
os.register_at_fork(after_in_child=lambda: list(map(Session.disown, _sessions)))


@stored_name
class Ensemble(OptionsExecutor):
    """A `concurrent.futures.Executor` over this machine, or over `pilots`.

    `max_workers` is the number of cores to use here. `dir` keeps the run; without it, one that succeeds leaves no
    files. `total_resources` are the run's amounts of named things, such as licences. `initializer(*initargs)` runs
    once in each worker. `routing` and `order` are policies: see `covey.policies`.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        dir: str | os.PathLike[str] | None = None,
        pilots: Iterable[Pilot | str] = (),
        routing: object = None,
        order: object = None,
        depth: int | None = None,
        total_resources: Mapping[str, int] | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
    ) -> None:
        setup = make_setup(max_workers, pilots, depth, total_resources, routing=routing, order=order)
        pickled = None
        if initializer is not None:
            from covey.client.pickling import pickle_initializer

            if not callable(initializer):
                raise TypeError("initializer must be a callable")
            pickled = pickle_initializer(initializer, tuple(initargs))
        run = _create(dir, setup)
        connection = Connection.start(run, *["temporary"] * (dir is None), attached=True)
        self._join(connection, pickled, owner=True, temporary=dir is None)

    def _join(self, connection: Connection, initializer: bytes | None, owner: bool, temporary: bool) -> None:
        from covey.client.submitter import Submitter  # It loads cloudpickle, while the root starts.

        run = connection.run

        def on_end() -> None:
            tally = run.tally(1) if temporary else None
            if tally and not tally.failed and not tally.waiting and tally.state != "running":
                run.remove()
            _sessions.discard(session)

        session = Session(connection, owner, on_end)
        _sessions.add(session)
        if _at_prompt():
            from covey.client.notebooks import guard

            guard(_sessions)
        super().__init__(Submitter(session, initializer), Template(), (), None)
        weakref.finalize(self, session.close).atexit = False

    @property
    def dir(self) -> str:
        """The run directory."""
        return self._submitter.session.run.path

    def future(self, id: int) -> TaskFuture[Any]:
        """A future of any task of the run, whoever submitted it."""
        return self._submitter.session.watch(parse_count(id, 1, 1 << 53))

    def cancel(self, *futures: TaskFuture[Any]) -> None:
        """Cancel tasks, running ones too, and wait until they have gone. Those that have ended stay as they are."""
        unended = [future for future in self._futures(futures) if not future.done()]
        if spans := merge_spans((future.id, future.id + 1) for future in unended):
            session = self._submitter.session
            session.send(Mark(spans, KILL))
            for future in unended:
                if future._bundle.session is session:
                    session.wait(future.done)
                else:
                    session.ask(lambda serial: Wait(serial, spans))

    def add_pilot(self, pilot: Pilot | str) -> None:
        """Let the run have pilots of this kind too."""
        offer = read_offer(pilot)
        self._submitter.session.ask(lambda serial: AddPilot(serial, offer))

    def pilots(self) -> list[dict[str, str]]:
        """Every pilot so far: its `name`, `site`, `state`, `job`, `detail` and `spec`."""
        session = self._submitter.session
        session.ask(lambda serial: Wait(serial, []))
        return [pilot.describe() for pilot in session.run.pilots()]

    def cancel_pilots(self, *names: str) -> None:
        """Cancel these pilots, or those of these sites, or with no names all. Their tasks go back to waiting."""
        self._submitter.session.ask(lambda serial: CancelPilots(serial, list(names)))

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks. An ensemble that owns its run ends it once all its tasks have ended."""
        session = self._submitter.session
        if cancel_futures:
            session.cancel_waiting()
        session.close()
        if wait:
            _finish(session, spare=_at_prompt())

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if not isinstance(error, KeyboardInterrupt):
            self.shutdown()
        else:
            _interrupted(self._submitter.session, spare=_at_prompt())

    def __reduce__(self) -> tuple[Any, ...]:
        """A task that is given the ensemble gets a connection to its run."""
        return connect, (self.dir,)

    def __repr__(self) -> str:
        return f"<Ensemble in {self.dir}>"

    def _repr_html_(self) -> str:
        from covey.client.notebooks import show_html

        return show_html(self._submitter.session)


@stored_name
def connect(dir: str | os.PathLike[str] | None = None) -> Ensemble:
    """An Ensemble on a live run: by default the one that this is a task of, or else the newest under `.covey`.

    Shutting it down waits for its own tasks, and leaves the run going.
    """
    ensemble = Ensemble.__new__(Ensemble)
    ensemble._join(Connection.open(RunDir.find(dir)), None, owner=False, temporary=False)
    return ensemble


def _create(dir: str | os.PathLike[str] | None, setup: RunConfig) -> RunDir:
    try:
        return RunDir.create(dir, setup)
    except InputError:
        if dir is not None:
            raise
        import tempfile  # A process pool works in a directory that cannot be written, and so must this.

        return RunDir.create(tempfile.mkdtemp(prefix="covey-"), setup)


def _at_prompt() -> bool:
    """IPython and Jupyter set this too."""
    return hasattr(sys, "ps1")


def _finish(session: Session, spare: bool = False) -> None:
    try:
        session.join()
    except KeyboardInterrupt:
        _interrupted(session, spare)
        raise


def _interrupted(session: Session, spare: bool) -> None:
    if spare:
        from covey.client.notebooks import note_interrupt

        note_interrupt(session)
    else:
        session.stop()
        session.close()
        _finish(session)
        if session.owner and os.path.isdir(session.run.path):
            print(f"covey: interrupted; to go on: covey resume --dir {session.run.path}", file=sys.stderr)


@atexit.register
def _finish_all() -> None:
    interrupted = isinstance(getattr(sys, "last_value", None), KeyboardInterrupt) and not _at_prompt()
    for session in list(_sessions):
        if interrupted:
            _interrupted(session, spare=False)
        else:
            session.close()
            _finish(session)
