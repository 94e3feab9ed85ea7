"""One seed's group under faults. Its processes race for shared tags, and remember every answer that they get.

Checked: all copies of a process get the same answers, no value is taken twice or comes from nowhere, and the accepted
result of each process tells of the answers that its copies got.
"""

import math
from collections.abc import Callable, Generator
from random import Random

from msgspec import msgpack

from covey.core import events as e
from covey.model import client_messages as r
from covey.model.dataspace_calls import CallPosition, DataspaceCall
from covey.model.journal_records import CopyPlaced, DataspaceCallApplied, Ended, ReplicaResultChosen, RunCounts
from covey.model.nodes import ROOT
from covey.model.task_spec import Block, Context, Function, Replication, Submission, Template
from covey.sim.clock import Clock
from covey.sim.executor import Attempt
from covey.sim.faults import Faults
from covey.sim.workload import draw_settings
from covey.sim.world import Process, World

Step = tuple[str, str, bytes | None]
"""A call's verb and tag, with the value that it put or got."""

Program = Generator[DataspaceCall, bytes | None, bytes]
_DEADLINE = 3000.0


def program(seed: int, position: CallPosition, restored: bytes | None, laps: int) -> Program:
    """What it does next depends on every answer so far, so one wrong answer makes a copy diverge."""
    rank = position.rank
    first, steps = msgpack.decode(restored, type=tuple[int, list[Step]]) if restored else (0, [])
    for lap in range(first, laps):
        rng = Random(f"{seed} {rank} {steps}")
        calls = [
            DataspaceCall(
                rng.choice(["put", "put", "get", "get", "read"]), rng.choice("ab"), timeout=rng.choice([0, 0.3, 2])
            )
            for _ in range(rng.randrange(4))
        ]
        for call in (
            *calls,
            DataspaceCall("put", f"{lap} {(rank + 1) % position.size}"),
            DataspaceCall("get", f"{lap} {rank}"),
        ):
            if call.verb == "put":
                value: bytes | None = b"%d.%d" % (rank, len(steps))
                yield DataspaceCall("put", call.tag, value or b"", value or b"")
            else:
                value = yield call
            steps.append((call.verb, call.tag, value))
        if rng.random() < 0.5:
            yield DataspaceCall("checkpoint", value=msgpack.encode((lap + 1, steps)))
    return msgpack.encode(steps)


class _Copy:
    def __init__(self, slot: int, pace: float) -> None:
        self.slot, self.pace = slot, pace
        self.program: Program | None = None
        self.call = DataspaceCall("begin")


class GroupTrial:
    def __init__(self, seed: int, faulty: bool = True, story: Callable[[str], None] | None = None) -> None:
        rng = self._rng = Random(seed)
        self._seed, self._story, self._clock = seed, story, Clock()
        self.world = World(self._clock, draw_settings(rng), self, self)
        self.world.clients.append(lambda tell: None)
        self.faults = Faults(rng, self.world, self._narrate, self._forget_what_was_lost)
        self.transit = self.faults.transit
        self.copies = Replication(rng.randint(1, 3), spares=rng.choice([0, 0, 1, 2]), size=rng.randint(1, 4))
        self.repeated = 0  # answers that a second copy got
        self._laps, self._lag = rng.randint(2, 8), rng.choice([0.0, 0.0005, 0.02])
        self._running: dict[tuple[Process, int], _Copy] = {}
        self._answers: dict[tuple[int, int], Step] = {}  # by rank and number
        self._members: set[int] = set()  # copies of the group's present attempt
        self._tally = RunCounts()
        for _ in range(rng.choice([1, 2, 4, 7, 12]) if faulty else 0):
            self._clock.at(rng.uniform(0, 2 * self._laps), self.faults.strike)

    def run(self) -> None:
        world, clock = self.world, self._clock
        self._narrate(f"{world.settings} {self.copies}")
        while self._tally.state != "done" or not world.history().ended:
            assert clock.now < _DEADLINE, "the run does not end"
            self._narrate("RESUME")
            self._tally = RunCounts()
            world.start()
            template = Template(Function(b"", "program"), "here", collect=True, copies=self.copies)
            requests: list[r.Request] = [r.Close(when_done=True)]
            if world.history().next_id == 1:
                requests[:0] = r.DefineContext(Context("here", b"/", {})), r.Submit([Submission(template, 1, [b""])])
            world.root.post(e.ClientSent(0, requests))
            while world.root.alive:
                assert clock.now < _DEADLINE, "the run does not end"
                clock.run(clock.now + 0.5)
            clock.run(clock.now + self._rng.choice([0.0, 0.5, 4.0, 20.0]))
        *_, chosen = (
            each for root in world.incarnations[ROOT] for each in root.journal if isinstance(each, ReplicaResultChosen)
        )
        assert chosen.value, "the group is done, and has no result"
        self._judge([msgpack.decode(each, type=list[Step]) for each in msgpack.decode(chosen.value[1:])])

    def _judge(self, results: list[list[Step]]) -> None:
        told = {(rank, number): step for rank, steps in enumerate(results) for number, step in enumerate(steps, 1)}
        assert told == self._answers, "a result tells of other answers than its process got"
        put = {(tag, value) for verb, tag, value in told.values() if verb == "put"}
        assert all((tag, value) in put for _, tag, value in told.values() if value), "a value came from nowhere"
        taken = [value for verb, _, value in told.values() if verb == "get" and value]
        assert len(taken) == len(set(taken)), "a value was taken twice"

    def _forget_what_was_lost(self) -> None:
        """A call that the journal has lost in a power cut never happened."""
        counts = [0] * self.copies.size
        for record in (record for root in self.world.incarnations[ROOT] for record in root.journal):
            if isinstance(record, DataspaceCallApplied):
                counts[record.rank] += 1
            elif isinstance(record, Ended) and record.failure:
                counts = [0] * self.copies.size
        self._answers = {key: step for key, step in self._answers.items() if key[1] <= counts[key[0]]}

    def _narrate(self, line: str) -> None:
        if self._story:
            self._story(f"{self._clock.now:10.4f} {line}")

    def _on_answer(self, process: Process, answer: e.AnswerDataspaceCall) -> None:
        copy = self._running[process, answer.id]
        call, value = copy.call, answer.value
        if call.verb in ("put", "get", "read") and answer.id in self._members:
            key, step = (answer.position.rank, answer.position.number), (call.verb, call.tag, call.value or value)
            self.repeated += key in self._answers
            assert self._answers.setdefault(key, step) == step, "two copies of a process got different answers"
        if not copy.program:
            copy.program, value = program(self._seed, answer.position, value, self._laps), None
        pause = copy.pace * self._rng.random()
        try:
            copy.call = copy.program.send(value)
            self._clock.after(pause, self._call, process, answer.id)
        except StopIteration as end:
            self._clock.after(pause, process.executor.finish, copy.slot, end.value)

    def _call(self, process: Process, id: int) -> None:
        copy = self._running[process, id]
        if copy.slot in process.executor.batches:
            process.post(e.DataspaceCalled(id, copy.call))

    # For the world.

    def lag(self, process: Process) -> float:
        return self._lag * self._rng.random()

    def start_up(self, name: str) -> float:
        return self._rng.uniform(0.01, 0.3)

    def attempt(self, process: Process, order: e.StartBatch, block: Block, id: int) -> Attempt:
        assert (process, id) not in self._running, "a copy started twice"
        self._running[process, id] = _Copy(order.slot, self._rng.choice([0.001, 0.1, 0.5, 0.5, 5.0]))
        self._clock.after(self._rng.uniform(0, 0.5), self._call, process, id)
        return Attempt(math.inf, dying=self._rng.random() ** 4)

    def turned(self, process: Process, events: list[e.Event], actions: list[e.Action]) -> None:
        for action in actions:
            self._narrate(f"{process} -> {action}")
            match action:
                case e.AnswerDataspaceCall():
                    self._on_answer(process, action)
                case e.WriteStatus():
                    self._tally = action.tally
                case e.Write(record=CopyPlaced(copy=id)):
                    self._members.add(id)
                case e.Write(record=Ended(failure=failure)) if failure:
                    assert failure.cause == "lost", f"the group has failed: {failure}"
                    self._answers, self._members = {}, set()  # The rescue starts it afresh.
                case e.SendReplies():
                    assert "diverged" not in str(action.replies), "a copy has diverged"
                case e.Exit():
                    return
        if actions:
            process.machine.check()
