"""What an Ensemble needs at a prompt or in a notebook: a display of its state, and safety from interrupts."""

import os
import signal
import sys
import threading
import time
from collections.abc import Collection
from html import escape
from types import FrameType

from msgspec.structs import asdict

from covey.client.python_internals import is_held_by_this_thread
from covey.client.session import Session
from covey.model.display_text import show_count
from covey.model.errors import RunError
from covey.store.run_directory import RunDir
from covey.store.run_reader import read_counts

_DEFERRAL_TIMEOUT = 10.0  # After this, an interrupt is let through, since the root may never read what is being sent.
_RETRY_SECONDS = 0.001
_PUBLISHING_SECONDS = 0.1


class _InterruptDeferrer:
    """Puts an interrupt off while the main thread is in the middle of a submission, which it would leave half sent.

    It is a signal handler, so submitting pays nothing for it.
    """

    def __init__(self) -> None:
        self._sessions: Collection[Session] = ()
        self._deferred_since = 0.0

    def protect(self, sessions: Collection[Session]) -> None:
        self._sessions = sessions
        self.install()

    def install(self) -> None:
        """Become the handler of SIGINT, unless the user has set another."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and self._sessions and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_interrupt)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        self._deferred_since = self._deferred_since or time.monotonic()
        is_submitting = any(is_held_by_this_thread(session.lock) for session in list(self._sessions))
        if is_submitting and time.monotonic() - self._deferred_since < _DEFERRAL_TIMEOUT:
            threading.Timer(_RETRY_SECONDS, signal.pthread_kill, (threading.get_ident(), number)).start()
        else:
            self._deferred_since = 0.0
            raise KeyboardInterrupt


_deferrer = _InterruptDeferrer()


def defer_interrupts_in(sessions: Collection[Session]) -> None:
    """Keep interrupts out of these sessions, and of those that join the collection later."""
    _deferrer.protect(sessions)
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    # Jupyter puts Python's own handler back for each cell.
    if shell and _deferrer.install not in shell.events.callbacks["pre_execute"]:
        shell.events.register("pre_execute", _deferrer.install)


def show_html(session: Session) -> str:
    """Return the run's state, its nodes, a progress bar and its counts of tasks, as HTML."""
    run = session.run
    title = f"<b>Ensemble</b> in <code>{escape(run.path)}</code>"
    try:
        session.synchronise()
        time.sleep(_PUBLISHING_SECONDS)  # The root has all that was submitted, and has yet to publish it.
    except RunError:
        if not os.path.isdir(run.path):
            return f"<div>{title}: ended with no failure, and left no files</div>"
    counts = asdict(read_counts(run))
    state = counts.pop("state")
    if state == "running" and (nodes := _describe_nodes(run)):
        state += f" on {nodes}"
    total = sum(counts.values())
    ended = total - counts["waiting"] - counts["running"]
    headings = "".join(f"<th>{name}</th>" for name in counts)
    cells = "".join(f"<td>{count:,}</td>" for count in counts.values())
    return (
        f"<div><div>{title}: {state}</div>"
        f'<progress max="{total or 1}" value="{ended}" style="width:24em"></progress>'
        f"<table><tr>{headings}</tr><tr>{cells}</tr></table></div>"
    )


def _describe_nodes(run: RunDir) -> str:
    """Return what the nodes that are up have in all, as in `2 nodes, 64 cores`."""
    capacities = [node.capacity for node in run.nodes() if node.capacity and node.state == "up"]
    totals = {
        "node": len(capacities),
        "core": sum(capacity.cores for capacity in capacities),
        "GPU": sum(capacity.gpus for capacity in capacities),
    }
    return ", ".join(show_count(count, noun) for noun, count in totals.items() if count)
