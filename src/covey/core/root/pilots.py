"""The root's pilots: when one is asked for, when it has joined, and when it goes.

- A pilot is in the journal before it is submitted, under a name by which its job can be found again.
- Tasks wait at the root. A pilot gets some only once its launchers are up.
- Each offer answers the work that nothing running can start. So several may queue for the same work, and those
  that are no longer wanted are withdrawn.
- Only the batch system's word, or silence, ends a pilot. A query that fails changes nothing.
- An offer whose pilots fail to start, or come up unable to run what they were asked for, is given up after a few tries.
"""

import math
from collections import Counter
from collections.abc import Callable

from msgspec.structs import replace

from covey.core.events import Action, CancelPilot, PilotsPolled, PilotSubmitted, PollPilots, SubmitPilot, Write
from covey.core.manager.root_dispatcher import RootDispatcher
from covey.core.replay import ReplayedState
from covey.model.errors import unknown
from covey.model.gangs import count_slots
from covey.model.journal_records import PilotStateChanged, PilotTemplateChanged
from covey.model.nodes import BOUNDLESS, Capacity
from covey.model.pilots import PilotState, PilotTemplate, usable_seconds
from covey.model.task_spec import Needs

TRIES = 3
POLL = 30.0
"""Seconds between queries, once nothing is expected."""

_LOOK = 0.25  # seconds between looks at the demand
_GUESS = 32  # tasks at once on a node that has not been seen yet
_WIND_UP = 4.0  # seconds after a pilot's end, in which its tasks go


class PilotPool:
    """An offer, and what its pilots have shown of it."""

    def __init__(self, offer: PilotTemplate) -> None:
        self.offer = offer
        gpus = BOUNDLESS.gpus if offer.gpus is None else offer.gpus
        capacity = Capacity(offer.cores or BOUNDLESS.cores, gpus, offer.memory or BOUNDLESS.memory, site=offer.site)
        self.nodes = Counter({capacity: offer.nodes or 1 << 14})
        self.seconds = usable_seconds(offer.walltime) if offer.walltime else math.inf
        self.seen = False
        self.strikes = 0
        self.retry = self.wanted = -math.inf  # when it may next submit, and when it last wanted all that are queued
        self.spent = ""  # why it gives no more pilots

    @property
    def has_gpus(self) -> bool:
        return (self.seen or bool(self.offer.gpus)) and any(capacity.gpus for capacity in self.nodes)


class PilotManager:
    def __init__(self, below: RootDispatcher, actions: list[Action], notify: Callable[[str], None]) -> None:
        self._below, self._actions, self._notify = below, actions, notify
        self.supplies: dict[str, PilotPool] = {}  # by spec
        self.pilots: dict[str, PilotStateChanged] = {}
        self.live: dict[str, PilotStateChanged] = {}
        self.changed = False  # since it was last published
        self._busy: dict[str, float] = {}  # when each pilot that has had a launcher up last had work
        self._proven: set[str] = set()  # those that have come up as they should
        self._look = self._poll = -math.inf
        self._gap = 1.0

    def resume(self, offers: tuple[PilotTemplate, ...], history: ReplayedState, now: float) -> None:
        for offer in (*offers, *history.offers.values()):
            self._supply(offer)
        self.pilots.update(history.pilots)
        self.live = {name: pilot for name, pilot in self.pilots.items() if pilot.state not in ("ended", "failed")}
        self.changed = bool(self.pilots)
        for pilot in list(self.live.values()):
            if pilot.spec not in self.supplies:
                self._end(pilot, "ended", "the run no longer asks for it")
            elif not pilot.job:
                self._actions.append(SubmitPilot(pilot, again=True))
            if pilot.state == "running" and pilot.name in self.live:
                self._below.add_child(pilot.name, now)
                self._proven.add(pilot.name)

    def _supply(self, offer: PilotTemplate) -> None:
        self._below.keep_tasks_back()
        known = self.supplies.get(offer.spec)
        if known and not known.spent:
            offer = replace(offer, min=known.offer.min + offer.min, max=known.offer.max + offer.max)
        self.supplies[offer.spec] = PilotPool(offer)
        self.changed = True

    # From clients.

    def add(self, offer: PilotTemplate) -> None:
        self._supply(offer)
        self._actions.append(Write(PilotTemplateChanged(offer)))

    def cancel(self, names: list[str]) -> str | None:
        """Pilots by name, or all of a site, or with no names all. None comes in their place. Give any refusal."""
        sites = [supply.offer.site for supply in self.supplies.values()]
        if bad := [name for name in names if name not in self.pilots and name not in sites]:
            return unknown("pilot or site", bad[0], [*self.live, *sites])
        for spec, supply in list(self.supplies.items()):
            every = not names or supply.offer.site in names
            pilots = [pilot for pilot in self.live.values() if pilot.spec == spec and (every or pilot.name in names)]
            most = 0 if every else supply.offer.max - len(pilots)
            if most <= 0:
                del self.supplies[spec]
            if most < supply.offer.max:
                supply.offer = replace(supply.offer, min=min(supply.offer.min, max(most, 0)), max=max(most, 0))
                self._actions.append(Write(PilotTemplateChanged(supply.offer, instead=True)))
            for pilot in pilots:
                self._end(pilot, "ended", "cancelled")
        self.changed = True
        return None

    def close(self) -> None:
        for pilot in list(self.live.values()):
            self._end(pilot, "ended", "the run has ended")

    # From the batch systems, and the pilots.

    def on_submitted(self, event: PilotSubmitted, now: float) -> None:
        if pilot := self.live.get(event.name):
            if event.job:
                self._note(replace(pilot, job=event.job, state="running" if pilot.state == "running" else "queued"))
                self._expect(now)
            else:
                self._fail(pilot, event.refusal, now)

    def on_polled(self, event: PilotsPolled, now: float) -> None:
        for name, job in event.jobs.items():
            if (pilot := self.live.get(name)) is None:
                continue
            if job.state != "ended":
                if pilot.state == "queued" and job.detail != pilot.detail:
                    self.pilots[name] = self.live[name] = replace(pilot, detail=job.detail)
                    self.changed = True
            elif name in self._busy or (pilot.state == "running" and not job.returncode):
                self._end(pilot, "ended", job.detail, cancel=False)
            else:
                self._fail(pilot, job.detail, now)

    def admit(self, name: str, now: float) -> None:
        """A packet has come from one that is no child."""
        if pilot := self.live.get(name):
            self._note(replace(pilot, state="running", detail=""))
            self._below.add_child(name, now)

    def _note(self, pilot: PilotStateChanged) -> None:
        self.pilots[pilot.name] = self.live[pilot.name] = pilot
        self._actions.append(Write(pilot))
        self.changed = True

    def _end(self, pilot: PilotStateChanged, state: PilotState, detail: str, cancel: bool = True) -> None:
        self._note(replace(pilot, state=state, detail=detail))
        del self.live[pilot.name]
        self._busy.pop(pilot.name, None)
        self._proven.discard(pilot.name)
        self._below.remove_child(pilot.name)
        if cancel:
            self._actions.append(CancelPilot(pilot))
        if (supply := self.supplies.get(pilot.spec)) and supply.offer.once and state == "ended":
            supply.spent = f"pilot {pilot.name} has ended"

    def _fail(self, pilot: PilotStateChanged, detail: str, now: float) -> None:
        self._end(pilot, "failed", detail, cancel=pilot.state == "running")
        message = f"pilot {pilot.name} ({pilot.site}) failed: {detail}"
        supply = self.supplies[pilot.spec]
        supply.strikes += 1
        supply.retry = now + min(3.0 ** (supply.strikes - 1), 300)
        # While others of its kind are in the queue, a refusal may only say that there are enough.
        if supply.strikes >= TRIES and (pilot.job or not any(p.spec == pilot.spec for p in self.live.values())):
            supply.spent = message
        if supply.strikes == 1:
            self._notify(message)

    def _expect(self, now: float) -> None:
        self._gap, self._poll = 1.0, min(self._poll, now + 1)

    # Deciding.

    def advance(self, now: float) -> None:
        if now < self._look and self.live:
            return
        self._look = now + _LOOK
        for pilot in list(self.live.values()):
            if pilot.state == "running":
                self._watch(pilot, now)
        unserved = self._below.unserved()
        for supply in self.supplies.values():
            if not supply.spent:
                self._scale(supply, unserved, now)
        if now >= self._poll and (queried := [pilot for pilot in self.live.values() if pilot.job]):
            self._gap = min(2 * self._gap, POLL)
            self._poll = now + self._gap
            self._actions.append(PollPilots(queried))

    def _watch(self, pilot: PilotStateChanged, now: float) -> None:
        child, supply = self._below.child_status(pilot.name), self.supplies[pilot.spec]
        launchers = [node for node in child.nodes if node.capacity]
        states = {node.state for node in launchers}
        if child.has_tasks or ("up" in states and pilot.name not in self._busy):
            self._busy[pilot.name] = now
        if child.has_tasks:
            self._prove(pilot, supply)
        if not supply.seen and states == {"up"}:
            supply.nodes, supply.seen = Counter(node.capacity for node in launchers if node.capacity), True
            supply.seconds = min(supply.seconds, child.ends - now)
            self.changed = True
        if child.state == "quiet" and self._gap == POLL:
            self._expect(now)
        if now >= child.ends + (_WIND_UP if child.has_tasks else 0):
            self._end(pilot, "ended", "its time is up")
        elif child.state == "lost" or (child.is_ready and states <= {"lost", "sick"}):
            if pilot.name in self._busy:
                self._end(pilot, "ended", "it was lost")
            else:
                self._fail(pilot, "none of its launchers came up", now)

    def _prove(self, pilot: PilotStateChanged, supply: PilotPool) -> None:
        self._proven.add(pilot.name)
        supply.strikes = 0

    def _scale(self, supply: PilotPool, unserved: dict[Needs, int], now: float) -> None:
        offer = supply.offer
        own = [pilot for pilot in self.live.values() if pilot.spec == offer.spec]
        coming = [pilot for pilot in own if pilot.name not in self._busy or self._is_filling(pilot)]
        load = {needs: count / slots for needs, count in unserved.items() if (slots := self._slots(supply, needs))}
        wanted = math.ceil(sum(load.values()) - 1e-9)
        if wanted >= len(coming):
            supply.wanted = now
        spare = (
            [] if offer.once else [p for p in own if p not in coming and not self._below.child_status(p.name).has_tasks]
        )
        unfit = [pilot for pilot in spare if not any(self._below.child_could_run(pilot.name, n) for n in load)]
        for pilot in (pilot for pilot in spare if pilot.name not in self._proven):
            if load and pilot in unfit:  # The next may do no better.
                return self._fail(pilot, "it came up with too little time or room for the waiting tasks", now)
            if now > self._busy[pilot.name]:  # By now, the dispatcher has counted its time.
                self._prove(pilot, supply)
        if unfit and wanted > len(coming) and len(own) >= offer.max:
            self._end(unfit[0], "ended", "it could not run the waiting tasks")
        elif len(own) > offer.min and not offer.once:
            if idle := [pilot for pilot in spare if now - self._busy[pilot.name] >= offer.idle]:
                self._end(idle[0], "ended", "it was idle")
            elif coming and coming[-1].state != "running" and now - supply.wanted >= offer.idle:
                self._end(coming[-1], "ended", "it was no longer needed")
        if now >= supply.retry:
            more = min(offer.max - len(own), max(wanted - len(coming), offer.min - len(own)))
            for _ in range(min(more, 1) if supply.strikes else more):
                self._note(pilot := PilotStateChanged(f"p{len(self.pilots) + 1}", offer.spec, offer.site, "submitting"))
                self._actions.append(SubmitPilot(pilot))
                supply.wanted = now

    def _is_filling(self, pilot: PilotStateChanged) -> bool:
        child = self._below.child_status(pilot.name)
        return not child.is_ready or any(node.state in ("starting", "quiet") for node in child.nodes)

    def _slots(self, supply: PilotPool, needs: Needs) -> int:
        """How many of these tasks one more pilot would run. GPUs are asked for only by tasks that need them."""
        fitting = [
            each
            for each in self.supplies.values()
            if not each.spent and needs.seconds <= each.seconds and count_slots(needs, each.nodes)
        ]
        if needs.gpus:
            suited = [each for each in fitting if each.has_gpus] or fitting
        else:
            suited = [each for each in fitting if not each.has_gpus]
            suited = suited or ([] if self._below.own_nodes_could_run(needs) else fitting)
        if supply not in suited:
            return 0
        slots = count_slots(needs, supply.nodes)
        return slots if supply.seen or supply.offer.cores else min(slots, _GUESS * (supply.offer.nodes or 1))
