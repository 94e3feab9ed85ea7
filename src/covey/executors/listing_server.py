"""Tells the tasks on one node where the run's actors and services are. This runs in the launcher's process.

Toward a caller it acts as the root does toward a client: it takes `Locate`, and sends `Listings` from then on.
"""

import os
from collections.abc import Callable

import msgspec

from covey.core.events import CallerWaited
from covey.model.task_notes import Listing
from covey.model.tree_messages import Listings, Locate
from covey.store.run_directory import RunDir
from covey.system.channel import Channel
from covey.system.loop import Loop
from covey.system.unix_listener import UnixListener

_REPEAT_SECONDS = 1.0  # The root hears no more often than this that callers here wait for the same thing.
_decode_requests = msgspec.msgpack.Decoder(list[Locate]).decode


def socket_name(run: RunDir, node: str) -> str:
    """Return the name under which a node's launcher listens. Only those who have the run's key can work it out."""
    return f"covey-{run.secret(f'listings on {node}')[:12].hex()}"


class ListingServer:
    """Keeps the node's copy of the listings, and sends each caller those that it has asked for as they change."""

    def __init__(self, loop: Loop, run: RunDir, node: str, post: Callable[[CallerWaited], object]) -> None:
        self._loop = loop
        self._post = post
        self._listings: dict[int, Listing] = {}
        self._callers: dict[Channel, set[int]] = {}
        self._just_reported: set[tuple[int, ...]] = set()
        self._listen(socket_name(run, node))

    def update(self, listings: list[Listing]) -> None:
        self._listings.update((listing.id, listing) for listing in listings)
        for channel, ids in self._callers.items():
            if followed := [listing for listing in listings if listing.id in ids]:
                channel.send([Listings(followed)])

    def _listen(self, name: str) -> None:
        try:
            self._listener = UnixListener(self._loop, {os.geteuid()}, self._on_accept, name)
        except OSError:  # The launcher that this one replaces has not gone yet.
            self._loop.later(_REPEAT_SECONDS, lambda: self._listen(name))

    def _on_accept(self, fd: int) -> None:
        channel: Channel = Channel(
            self._loop, fd, fd, lambda data: self._on_requests(channel, data), lambda: self._callers.pop(channel)
        )
        self._callers[channel] = set()

    def _on_requests(self, channel: Channel, data: bytes) -> None:
        for request in _decode_requests(data):
            self._callers[channel].update(request.ids)
            known = [self._listings[id] for id in request.ids if id in self._listings]
            channel.send([Listings(known)])
            if not any(listing.serving for listing in known):
                self._report(tuple(request.ids))

    def _report(self, ids: tuple[int, ...]) -> None:
        if ids not in self._just_reported:
            self._just_reported.add(ids)
            self._loop.later(_REPEAT_SECONDS, lambda: self._just_reported.remove(ids))
            self._post(CallerWaited(list(ids)))
