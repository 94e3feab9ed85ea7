"""An Ensemble at a prompt or in a notebook: it shows its state, and an interrupt does not end its run."""

import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Collection
from html import escape
from types import FrameType

from covey.client.session import Session
from covey.model.client_messages import Wait
from covey.model.display_text import show_count
from covey.model.errors import RunError
from covey.store.run_reader import read_tally

_PATIENCE = 10.0  # seconds, after which an interrupt is let through, since the root may never read what is being sent


class _Guard:
    """Puts an interrupt off while the main thread is in the middle of a submission. Submitting pays nothing for it."""

    def __init__(self) -> None:
        self.sessions: Collection[Session] = ()
        self._since = 0.0

    def install(self) -> None:
        on_main_thread = threading.current_thread() is threading.main_thread()
        if on_main_thread and self.sessions and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, self._on_interrupt)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        self._since = self._since or time.monotonic()
        busy = any(session.lock._is_owned() for session in list(self.sessions))  # type: ignore[attr-defined]
        if busy and time.monotonic() - self._since < _PATIENCE:
            threading.Timer(0.001, signal.pthread_kill, (threading.get_ident(), number)).start()
        else:
            self._since = 0.0
            raise KeyboardInterrupt


_guard = _Guard()


def guard(sessions: Collection[Session]) -> None:
    """Keep interrupts out of these sessions, and of those that join them."""
    _guard.sessions = sessions
    _guard.install()
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    # Jupyter puts Python's own handler back for each cell.
    if shell and _guard.install not in shell.events.callbacks["pre_execute"]:
        shell.events.register("pre_execute", _guard.install)


def note_interrupt(session: Session) -> None:
    print(f"covey: the run goes on; to end it: covey stop --dir {session.run.path}", file=sys.stderr)


def show_html(session: Session) -> str:
    run = session.run
    title = f"<b>Ensemble</b> in <code>{escape(run.path)}</code>"
    try:
        session.ask(lambda serial: Wait(serial, []))
        time.sleep(0.1)  # The root has all that was submitted, and has yet to publish it.
    except RunError:
        if not os.path.isdir(run.path):
            return f"<div>{title}: ended with no failure, and left no files</div>"
    tally = read_tally(run)
    counts = {state: getattr(tally, state) for state in tally.__struct_fields__[1:]}
    total = sum(counts.values())
    up = [node for node in run.nodes() if node.capacity and node.state == "up" and tally.state == "running"]
    has = Counter({"node": len(up)})
    for node in up:
        assert node.capacity
        has.update(core=node.capacity.cores, GPU=node.capacity.gpus)
    nodes = ", ".join(show_count(count, noun) for noun, count in has.items() if count)
    return (
        f"<div><div>{title}: {tally.state}{f' on {nodes}' if nodes else ''}</div>"
        f'<progress max="{total or 1}" value="{total - tally.waiting - tally.running}" style="width:24em"></progress>'
        f"<table><tr>{''.join(f'<th>{state}</th>' for state in counts)}</tr>"
        f"<tr>{''.join(f'<td>{count:,}</td>' for count in counts.values())}</tr></table></div>"
    )
