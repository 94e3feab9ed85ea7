"""This module runs actors and services, and tasks that call them, under one seed's faults.

- A caller holds its cores until its own node's listing leads it to an attempt that is really serving. So the run ends
  only if listings reach every node, and if an actor can start again among callers that have taken every core.
- No caller starts before its actor has served, and no listing names an address that its attempt has not had.
- An actor ends only when it is cancelled or all other tasks have ended, and never as a failure, however it has crashed.
"""

import math
from collections.abc import Callable
from random import Random

from covey.core import events as e
from covey.model import client_messages as r
from covey.model.journal_records import Ended, Submitted, TreeConfig
from covey.model.nodes import ROOT
from covey.model.task_notes import Listing, Serving
from covey.model.task_spec import Block, Context, Failure, Function, Needs, Submission, Template
from covey.model.tree_messages import Cancel
from fault_testing.fake_executor import AttemptPlan
from fault_testing.fault_injector import FaultInjector
from fault_testing.random_trees import draw_policies, draw_tree_config
from fault_testing.seeded_scenario import SeededScenario
from fault_testing.simulated_tree import SimulatedProcess, SimulatedTree

_CONTEXT = Context("context", b"/", {})
_CRASH = Failure("crash", "has crashed", -11)
_MOST_CRASHES = 6
_STEP_SECONDS = 0.25
_DEADLINE = 2000.0


def _fewest_cores(config: TreeConfig) -> int:
    return min(spec.hardware.capacity.cores for spec in config.tree.walk() if spec.hardware)


def _draw_submissions(rng: Random, config: TreeConfig) -> list[Submission]:
    """Return one submission for each task, the long-lived first. Any one node has room for those and for a caller."""

    def one(needs: Needs, priority: int = 0, after: int = 0) -> Submission:
        template = Template(Function(b"", "task"), _CONTEXT.key, needs, priority=priority)
        return Submission(template, 1, [b"call"], after=((after, 1),) if after else ())

    long_lived = rng.randint(1, _fewest_cores(config) - 1)
    submissions = [one(Needs(role=rng.choice(["actor", "service"]))) for _ in range(long_lived)]
    for _ in range(rng.randint(3, 40)):
        if rng.random() < 0.1:  # These may find no room until the user has cancelled the others.
            submissions.append(one(rng.choice([Needs(nodes=1), Needs(cores=_fewest_cores(config))])))
        else:
            submissions.append(one(Needs(), rng.choice([0, 0, 1]), rng.choice([0, *range(1, long_lived + 1)])))
    return submissions


class LongLivedScenario(SeededScenario):
    """Tests the core on the actors, services and faults of one seed."""

    def __init__(self, seed: int, with_faults: bool = True, log: Callable[[str], None] | None = None) -> None:
        super().__init__(seed, log)
        rng = self._rng
        config = draw_tree_config(rng)
        while _fewest_cores(config) < 2:
            config = draw_tree_config(rng)
        self.tree = SimulatedTree(self._clock, config, self, self, *draw_policies(rng))
        self.faults = FaultInjector(rng, self.tree, self._log, lambda: None)
        self.submissions = _draw_submissions(rng, config)
        self.answered_calls = 0
        # The id, epoch, process and slot of each attempt that has served, by its address.
        self.served: dict[str, tuple[int, int, SimulatedProcess, int]] = {}
        self._long_lived = [id for id, each in enumerate(self.submissions, 1) if each.template.needs.role]
        self._listings: dict[SimulatedProcess, dict[int, Listing]] = {}
        self._crashes_left = rng.randrange(_MOST_CRASHES) if with_faults else 0
        self._max_wake_seconds = rng.choice([0.0, 0.0005, 0.02])
        self._is_done = False
        self._has_cancelled = False
        self._submitted = 0
        self._has_closed = False
        self._client = 0
        self._earliest_close = self._schedule_early_faults() if with_faults else 0.0

    def run(self) -> None:
        """Run to the end. A failed check raises AssertionError, and whatever the core raises is let through."""
        tree, clock = self.tree, self._clock
        self._log(f"{tree.config!r} {self.submissions!r}")
        self._start()
        while tree.root.alive or not self._is_done:
            assert clock.now < _DEADLINE, "the run does not end"
            if not tree.root.alive:
                clock.run(clock.now + self._rng.choice([0.0, 0.5, 4.0, 20.0]))
                self._start()
            self._step()
            clock.run(clock.now + _STEP_SECONDS)
        self._wait_for_all_processes(_DEADLINE)

    # What the user does.

    def _start(self) -> None:
        self._log("START")
        self._is_done = self._has_closed = False
        self.tree.start()
        records = (record for record in self.tree.records_of(ROOT) if isinstance(record, Submitted))
        self._submitted = sum(len(record.submissions) for record in records)
        self._client = self.tree.add_client(self._on_replies)
        self._send(r.DefineContext(_CONTEXT))

    def _send(self, *requests: r.Request) -> None:
        self._clock.after(0.001, self.tree.root.post, e.ClientSent(self._client, list(requests)))

    def _step(self) -> None:
        if new := self.submissions[self._submitted :][: self._rng.choice([0, 1, 3, 40])]:
            self._send(*(r.Submit([each]) for each in new))  # A request can name only the tasks of earlier ones.
            self._submitted += len(new)
        elif self._submitted == len(self.submissions) and self._clock.now > self._earliest_close:
            self.faults.clear_triggers()
            if not self._has_closed:
                self._has_closed = True
                self._send(r.Close(when_done=True))

    def _on_replies(self, action: e.SendReplies) -> None:
        for reply in action.replies:
            assert not isinstance(reply, r.Refused), f"a sound request was refused: {reply}"

    def _on_warnings(self) -> None:
        """Do as covey advises when tasks find no room, once the callers have had some time."""
        root = self.tree.root
        spans = [(id, id + 1) for id in self._long_lived if id <= self._submitted]

        def cancel() -> None:
            if root is self.tree.root:
                self._has_cancelled = True
                self._send(Cancel(spans, "kill"))

        self._clock.after(20.0, cancel)

    # What the tasks do.

    def plan_attempt(self, process: SimulatedProcess, order: e.StartBatch, block: Block, id: int) -> AttemptPlan:
        rng = self._rng
        submission = self.submissions[id - 1]
        if block.template.needs.role:
            startup_seconds = rng.choice([0.01, 0.3, 3.0])
            self._clock.after(startup_seconds, self._begin_serving, process, order.slot, id, block.epoch)
            if self._crashes_left and rng.random() < 0.5:
                self._crashes_left -= 1
                return AttemptPlan(startup_seconds + rng.uniform(0.1, 5), failure=_CRASH)
            return AttemptPlan(math.inf, kill_seconds=rng.choice([0.0, 2.0]))
        if not submission.after:
            return AttemptPlan(rng.choice([0.001, 0.1, 1.0]))
        [(actor, _)] = submission.after
        has_served = any(each == actor for each, *_ in self.served.values())
        assert has_served or self._has_cancelled, f"task {id} has started before task {actor} has served"
        self._clock.after(rng.uniform(0.1, 3), self._call, process, order.slot, actor)
        return AttemptPlan(math.inf)

    def _begin_serving(self, process: SimulatedProcess, slot: int, id: int, epoch: int) -> None:
        if process.executor.is_running(slot):
            address = f"{process}:{slot}"
            self.served[address] = id, epoch, process, slot
            process.post(e.TaskNoted(slot, id, Serving(address)))

    def _call(self, process: SimulatedProcess, slot: int, actor: int) -> None:
        """End a caller if its node knows where the actor serves, or that it has ended. Otherwise try again later."""
        if not process.executor.is_running(slot):
            return
        listing = self._listings.get(process, {}).get(actor, Listing(actor, 0))
        is_answered = False
        if listing.serving:
            _, _, its_process, its_slot = self.served[listing.serving.address]
            is_answered = its_process.executor.is_running(its_slot)
        elif not listing.has_ended:
            process.post(e.CallerWaited([actor]))
        if is_answered or listing.has_ended:
            self.answered_calls += is_answered
            process.executor.finish(slot, b"")
        else:
            self._clock.after(1.0, self._call, process, slot, actor)

    # What else the tree asks of its Environment, and tells its Observer.

    def _on_action(self, process: SimulatedProcess, action: e.Action) -> None:
        match action:
            case e.SendUp() | e.SendDown():
                self.faults.on_packet_sent(process, action.packet)
            case e.UpdateListings():
                for listing in action.listings:
                    if listing.serving:
                        assert self.served[listing.serving.address][:2] == (listing.id, listing.epoch), (
                            "a listing is wrong"
                        )
                    self._listings.setdefault(process, {})[listing.id] = listing
            case e.Write(record=Ended() as ended) if ended.first in self._long_lived:
                assert ended.failure is None, f"task {ended.first} has failed: {ended.failure}"
                assert self._has_cancelled or self._has_closed, f"task {ended.first} has ended too early"
            case e.WriteNotes() if action.notes.warnings:
                self._on_warnings()
            case e.WriteStatus():
                self._is_done = action.counts.state == "done" and self._has_closed
