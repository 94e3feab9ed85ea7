"""The process that talks to batch systems for the root. They can take a minute to answer, and the root cannot wait.

It does what it was told even if the root dies. If the run was attached, it then cancels every pilot.
"""

import os
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from covey.core.events import Action, CancelPilot, Event, PilotsPolled, PilotSubmitted, PollPilots, SubmitPilot
from covey.model.errors import InputError, RunError
from covey.model.journal_records import PilotStateChanged
from covey.model.nodes import TreeSpec
from covey.runtime.node_config import NodeConfig, remote_command
from covey.sites.batch_jobs import cancel, describe, find, job_name, submit
from covey.sites.batch_jobs import poll as poll_jobs
from covey.sites.pilot_spec import read_spec
from covey.store.run_directory import RunDir
from covey.system import processes
from covey.system.channel import Channel, frame, receive_blocking, send_blocking
from covey.system.loop import Loop


class Configure(Action):
    own: NodeConfig


Order = SubmitPilot | CancelPilot | PollPilots
_decode_order = msgspec.msgpack.Decoder(Order | Configure).decode
_decode_event = msgspec.msgpack.Decoder(PilotSubmitted | PilotsPolled).decode


class SubmitterClient:
    """The root's end."""

    def __init__(self, loop: Loop, own: NodeConfig, post: Callable[[Event], None]) -> None:
        self._loop, self._own, self._post = loop, own, post
        self._unanswered: dict[str, PilotStateChanged] = {}
        self._polling = self._closing = False
        self._start()

    def _start(self) -> None:
        orders, answers = os.pipe(), os.pipe()
        words = processes.python_command("covey.runtime.pilots.submitter")
        self._pid = processes.spawn(words[0], words, os.environb, processes.descriptors(orders[0], answers[1]))
        self._loop.children[self._pid] = lambda _: self._loop.later(1, self._restart)
        os.close(orders[0])
        os.close(answers[1])
        self._channel = Channel(self._loop, answers[0], orders[1], self._on_answer, lambda: None)
        self._channel.send(Configure(self._own))

    def _restart(self) -> None:
        if not self._closing:
            self._polling = False
            self._start()
            for pilot in self._unanswered.values():
                self._channel.send(SubmitPilot(pilot, again=True))

    def send(self, order: Order, own: NodeConfig | None) -> None:
        """`own` is given when what pilots are told has changed."""
        if own:
            self._own = own
            self._channel.send(Configure(own))
        if isinstance(order, SubmitPilot):
            self._unanswered[order.pilot.name] = order.pilot
        elif isinstance(order, CancelPilot):
            self._unanswered.pop(order.pilot.name, None)
        elif self._polling:
            return
        else:
            self._polling = True
        self._channel.send(order)

    def _on_answer(self, data: bytes) -> None:
        event = _decode_event(data)
        if isinstance(event, PilotSubmitted):
            self._unanswered.pop(event.name, None)
        else:
            self._polling = False
        self._post(event)

    def close(self) -> None:
        self._closing = True
        self._loop.run_until(lambda: self._channel.flushed, 60)
        self._channel.close()
        self._loop.run_until(lambda: self._pid not in self._loop.children, 120)


class _Submitter:
    def __init__(self, own: NodeConfig) -> None:
        self.own, self._run = own, RunDir(own.dir)
        self.live: dict[str, PilotStateChanged] = {}

    def submit(self, pilot: PilotStateChanged, again: bool) -> PilotSubmitted:
        name = job_name(self._run, pilot.name)
        own = replace(self.own.for_child(TreeSpec(pilot.name)), spec=pilot.spec)
        source = "-" if read_spec(pilot.spec).kind == "ssh" else own.save()
        os.makedirs(self._run / "pilots", exist_ok=True)
        try:
            # A job that has already ended would be missed here. It does no harm to ask for that one again.
            job = find(pilot.spec, name) if again else None
            words = remote_command("covey.stored:run_pilot", source)
            job = job or submit(pilot.spec, name, words, self._log(pilot), frame(own))
        except (InputError, RunError) as error:
            return PilotSubmitted(pilot.name, "", str(error))
        self.live[pilot.name] = replace(pilot, job=job)
        return PilotSubmitted(pilot.name, job)

    def cancel(self, pilot: PilotStateChanged) -> None:
        pilot = self.live.pop(pilot.name, pilot)
        try:
            if job := pilot.job or find(pilot.spec, job_name(self._run, pilot.name)):
                cancel(pilot.spec, job)
        except RunError as error:
            print(f"cannot cancel pilot {pilot.name}: {error}", file=sys.stderr)

    def poll(self, pilots: list[PilotStateChanged]) -> PilotsPolled:
        self.live.update((pilot.name, pilot) for pilot in pilots)
        jobs = poll_jobs({pilot.job: pilot.spec for pilot in pilots})
        found = {pilot.name: describe(jobs[pilot.job], self._log(pilot)) for pilot in pilots if pilot.job in jobs}
        for name in (name for name, job in found.items() if job.state == "ended"):
            del self.live[name]
        return PilotsPolled(found)

    def _log(self, pilot: PilotStateChanged) -> str:
        return self._run / f"pilots/{pilot.name}.log"


def main() -> None:
    own = msgspec.msgpack.decode(receive_blocking(sys.stdin.buffer) or b"", type=Configure).own
    clerk = _Submitter(own)
    while data := receive_blocking(sys.stdin.buffer):
        order = _decode_order(data)
        with suppress(BrokenPipeError):
            if isinstance(order, SubmitPilot):
                send_blocking(1, clerk.submit(order.pilot, order.again))
            elif isinstance(order, PollPilots):
                send_blocking(1, clerk.poll(order.pilots))
            elif isinstance(order, Configure):
                clerk.own = order.own
            else:
                clerk.cancel(order.pilot)
    for pilot in list(clerk.live.values()) if own.root else ():
        clerk.cancel(pilot)
