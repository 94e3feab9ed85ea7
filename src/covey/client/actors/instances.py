"""A caller's view of one attempt of one actor: its link, the calls that are in flight there, and how busy it is."""

import random
import threading
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from covey.client.actors.call_futures import CallFuture
from covey.client.actors.caller import Caller, LockedChannel
from covey.client.futures import TaskFuture
from covey.executors.actor.links import Answers, Link, connect_on_this_host, decode_answers
from covey.model.task_notes import Serving

_RECONNECT_SECONDS = 2.0
_CONNECT_PATIENCE = 0.1  # A call waits so long for the link to the best instance, and then goes to another.
_NEWS_SECONDS = 0.05  # What an actor has said of its other callers holds for this long, beyond their calls' time.
_ties = random.Random()  # The program's own seed must not make all callers choose alike.


class PendingCall:
    """A call that has not been answered."""

    __slots__ = ("arguments", "future", "inputs", "losses", "method", "serial", "stored", "takes")

    def __init__(self, future: CallFuture[Any], method: str) -> None:
        self.future = future
        self.method = method
        self.arguments = b""
        self.takes: Sequence[TaskFuture[Any]] = ()  # The futures among its arguments.
        self.inputs: list[bytes] | None = None  # Their values, once all are there.
        self.stored: tuple[bytes, ...] = ()  # The values that were stored for it, and go when it ends.
        self.serial = 0
        self.losses = 0


class InstanceLink:
    """One attempt that is serving. One on this host is linked at once, and any other when it is first chosen.

    `on_answers` and `on_change` are called on the caller's thread, without the lock.
    """

    def __init__(
        self,
        caller: Caller,
        id: int,
        epoch: int,
        serving: Serving,
        on_answers: Callable[["InstanceLink", Answers], None],
        on_change: Callable[["InstanceLink"], None],
    ) -> None:
        self.id = id
        self.epoch = epoch
        self.serving = serving
        self.link: Link | None = None
        self.in_flight: dict[int, PendingCall] = {}  # by serial, in the order sent
        self.seconds_each = 1.0
        self.unreachable_since = 0.0
        self._caller = caller
        self._on_answers = on_answers
        self._on_change = on_change
        self._others_waiting = 0
        self._news_until = 0.0
        self._usable_from = 0.0
        self._connecting_since = 0.0
        self._found_address: str | None = None
        self._is_closed = False
        self._tie_break = _ties.random()
        self.is_near = self._link_on_this_host()

    def rank(self, now: float) -> tuple[int, bool, float]:
        """Return what is lowest for the instance that should get the next call."""
        others = self._others_waiting if now < self._news_until else 0
        return len(self.in_flight) + others, not self.is_near, self._tie_break

    def is_candidate(self, now: float) -> bool:
        """Return whether it is linked, or worth waiting a moment for."""
        if self.link:
            return True
        if self._connecting_since:
            return now < self._connecting_since + _CONNECT_PATIENCE
        return now >= self._usable_from and not self.in_flight

    def note_news(self, answers: Answers) -> None:
        self.seconds_each = answers.seconds_each
        self._others_waiting = answers.others_waiting
        if answers.others_waiting:
            self._news_until = monotonic() + _NEWS_SECONDS + 2 * answers.others_waiting * answers.seconds_each

    def connect(self) -> None:
        """Begin to link to it. Trying its addresses may take a second, so that has a thread of its own."""
        if self._connecting_since:
            return
        if self._link_on_this_host():
            self._on_change(self)
            return
        self._connecting_since = monotonic()
        self._caller.loop.later(_CONNECT_PATIENCE, lambda: self._on_change(self))
        threading.Thread(target=self._find_address, name="covey-connect", daemon=True).start()

    def finish_connecting(self) -> None:
        """Make the link, if the search for an address has ended."""
        address, self._found_address = self._found_address, None
        if address is None or self._is_closed:
            return
        self._connecting_since = 0.0
        if not address:
            self.unreachable_since = self.unreachable_since or monotonic()
            self._try_again_later()
            return
        from covey.executors.actor.remote_links import RemoteActor

        caller = self._caller
        self.link = remote = RemoteActor(
            caller.loop, caller.run, self.serving.socket, address, self._on_data, self._on_end
        )
        self.unreachable_since = 0.0
        caller.before_wait.add(remote.receive)

    def close(self) -> None:
        """Take the answers that have come already, and hang up."""
        self._is_closed = True
        if isinstance(self.link, LockedChannel):
            self.link.receive_all()
        self._unlink()

    def _link_on_this_host(self) -> bool:
        if connection := connect_on_this_host(self.serving.socket):
            fd = connection.detach()
            self.link = channel = LockedChannel(self._caller.loop, fd, fd, self._on_data, self._on_end)
            channel.lock = self._caller.lock
        return self.link is not None

    def _find_address(self) -> None:
        from covey.system.network import choose_address

        address = choose_address(self.serving.address, near=False) if self.serving.address else None
        self._found_address = address or ""
        self._on_change(self)

    def _try_again_later(self) -> None:
        self._usable_from = monotonic() + _RECONNECT_SECONDS
        self._caller.loop.later(_RECONNECT_SECONDS, lambda: self._on_change(self))

    def _on_data(self, data: bytes) -> None:
        self._on_answers(self, decode_answers(data))

    def _on_end(self) -> None:
        with self._caller.lock:
            self._unlink()
            self._try_again_later()

    @property
    def has_broken(self) -> bool:
        """Whether its link ended some time ago with calls in flight, and no listing has come to say why."""
        return bool(self.in_flight) and not self.link and monotonic() >= self._usable_from

    def _unlink(self) -> None:
        link: Any = self.link
        self.link = None
        if link:
            self._caller.before_wait.discard(link.receive)
            link.close()
