"""This module runs one seed's replicated group under faults. Its ranks race for the tags of a shared dataspace.

Each rank returns every answer that it got, and the scenario checks that:

- all copies of a rank get the same answers;
- no value is taken twice, or comes from nowhere;
- the accepted result of each rank lists the answers that its copies got.
"""

import math
from collections.abc import Callable, Generator
from random import Random

from msgspec import msgpack

from covey.core import events as e
from covey.model.dataspace_calls import CallPosition, DataspaceCall
from covey.model.journal_records import CopyPlaced, DataspaceCallApplied, Ended, ReplicaResultChosen, RunCounts
from covey.model.nodes import ROOT
from covey.model.task_spec import Block, Context, Function, Replication, Submission, Template
from covey.model.value_refs import GatheredValues, parse_value
from fault_testing.fake_executor import AttemptPlan
from fault_testing.fault_injector import FaultInjector, draw_fault_count
from fault_testing.random_trees import draw_tree_config
from fault_testing.seeded_scenario import SeededScenario, up_to_exit
from fault_testing.simulated_tree import SimulatedProcess, SimulatedTree

_Step = tuple[str, str, bytes | None]
"""A call's verb and tag, and the value that it put or got."""

_Program = Generator[DataspaceCall, bytes | None, bytes]
"""A copy's code, which yields its calls, is sent their answers, and returns its result."""

_CONTEXT = Context("here", b"/", {})
_POLL_SECONDS = 0.5
_DEADLINE = 3000.0


def _rank_program(seed: int, position: CallPosition, checkpoint: bytes | None, rounds: int) -> _Program:
    """Run one copy of a rank. Its next calls depend on every answer so far, so one wrong answer makes it diverge."""
    rank = position.rank
    first_round = 0
    steps: list[_Step] = []
    if checkpoint:
        first_round, steps = msgpack.decode(checkpoint, type=tuple[int, list[_Step]])
    for round_number in range(first_round, rounds):
        rng = Random(f"{seed} {rank} {steps}")
        calls = [_draw_call(rng) for _ in range(rng.randrange(4))]
        # Each round ends by passing a value round the ring of ranks, so that they wait for each other.
        calls.append(DataspaceCall("put", f"{round_number} {(rank + 1) % position.size}"))
        calls.append(DataspaceCall("get", f"{round_number} {rank}"))
        for call in calls:
            if call.verb == "put":
                value = b"%d.%d" % (rank, len(steps))
                yield DataspaceCall("put", call.tag, value, value)  # The value is short enough to be its own digest.
                steps.append((call.verb, call.tag, value))
            else:
                answer = yield call
                steps.append((call.verb, call.tag, answer))
        if rng.random() < 0.5:
            yield DataspaceCall("checkpoint", value=msgpack.encode((round_number + 1, steps)))
    return msgpack.encode(steps)


def _draw_call(rng: Random) -> DataspaceCall:
    return DataspaceCall(
        verb=rng.choice(["put", "put", "get", "get", "read"]),
        tag=rng.choice("ab"),
        timeout=rng.choice([0, 0.3, 2]),
    )


class _RunningCopy:
    """Holds how far one copy has come."""

    def __init__(self, slot: int, max_seconds_between_calls: float) -> None:
        self.slot = slot
        self.max_seconds_between_calls = max_seconds_between_calls
        self.program: _Program | None = None  # It starts with the answer to "begin", which gives the rank.
        self.call = DataspaceCall("begin")  # This is its open call, or its next one.


class GroupScenario(SeededScenario):
    """Tests the core on the group and the faults of one seed."""

    def __init__(self, seed: int, with_faults: bool = True, log: Callable[[str], None] | None = None) -> None:
        super().__init__(seed, log)
        rng = self._rng
        self._seed = seed
        self.tree = SimulatedTree(self._clock, draw_tree_config(rng), self, self)
        self._client = self.tree.add_client(lambda action: None)
        self.faults = FaultInjector(rng, self.tree, self._log, self._on_power_cut)
        self._replication = Replication(rng.randint(1, 3), spares=rng.choice([0, 0, 1, 2]), size=rng.randint(1, 4))
        self._rounds = rng.randint(2, 8)
        self._max_wake_seconds = rng.choice([0.0, 0.0005, 0.02])

        self.repeated_answers = 0  # So many answers went to a copy after another copy had got them.
        self._copies: dict[tuple[SimulatedProcess, int], _RunningCopy] = {}  # The key is the launcher and the id.
        self._current_copies: set[int] = set()  # These belong to the group's present attempt.
        self._answers: dict[tuple[int, int], _Step] = {}  # The key is the rank and the number of its call.
        self._counts = RunCounts()  # The root last published these.
        if with_faults:
            for _ in range(draw_fault_count(rng)):
                self._clock.at(rng.uniform(0, 2 * self._rounds), self.faults.inject)

    def run(self) -> None:
        """Run to the end. A failed check raises AssertionError, and whatever the core raises is let through."""
        clock = self._clock
        self._log(f"{self.tree.config} {self._replication}")
        while self._counts.state != "done" or not self.tree.replay().ended:
            assert clock.now < _DEADLINE, "the run does not end"
            self._start_root()
            while self.tree.root.alive:
                assert clock.now < _DEADLINE, "the run does not end"
                clock.run(clock.now + _POLL_SECONDS)
            clock.run(clock.now + self._rng.choice([0.0, 0.5, 4.0, 20.0]))
        self._check_results(self._accepted_results())

    def _start_root(self) -> None:
        self._counts = RunCounts()
        template = Template(Function(b"", "program"), _CONTEXT.key, collect=True, replication=self._replication)
        self._start_with(self._client, _CONTEXT, [Submission(template, 1, [b""])])

    # The checks.

    def _accepted_results(self) -> list[list[_Step]]:
        """Return the steps of each rank, as the result that the root chose last lists them."""
        chosen = [record for record in self.tree.records_of(ROOT) if isinstance(record, ReplicaResultChosen)]
        value = chosen[-1].value
        assert value, "the group is done, and has no result"
        gathered = parse_value(value)
        assert isinstance(gathered, GatheredValues), "the group's result is not a list of its ranks' results"
        return [msgpack.decode(part, type=list[_Step]) for part in gathered.parts]

    def _check_results(self, results: list[list[_Step]]) -> None:
        listed = {(rank, number): step for rank, steps in enumerate(results) for number, step in enumerate(steps, 1)}
        assert listed == self._answers, "a result tells of other answers than its rank got"
        steps = listed.values()
        put = {(tag, value) for verb, tag, value in steps if verb == "put"}
        assert all((tag, value) in put for _, tag, value in steps if value), "a value came from nowhere"
        taken = [value for verb, _, value in steps if verb == "get" and value]
        assert len(taken) == len(set(taken)), "a value was taken twice"

    def _check_answer(self, call: DataspaceCall, answer: e.AnswerDataspaceCall) -> None:
        key = (answer.position.rank, answer.position.number)
        step = (call.verb, call.tag, call.value or answer.value)
        if key in self._answers:
            self.repeated_answers += 1
            assert self._answers[key] == step, "two copies of a rank got different answers"
        else:
            self._answers[key] = step

    def _on_power_cut(self) -> None:
        """Forget the answers to calls that the root's journal has lost, since those calls never happened."""
        calls_kept = [0] * self._replication.size
        for record in self.tree.records_of(ROOT):
            if isinstance(record, DataspaceCallApplied):
                calls_kept[record.rank] += 1
            elif isinstance(record, Ended) and record.failure:
                calls_kept = [0] * self._replication.size
        for rank, number in list(self._answers):
            if number > calls_kept[rank]:
                del self._answers[rank, number]

    # The copies.

    def _on_answer(self, launcher: SimulatedProcess, answer: e.AnswerDataspaceCall) -> None:
        """Run a copy on to its next call, or to its end."""
        copy = self._copies[launcher, answer.id]
        if copy.call.verb in ("put", "get", "read") and answer.id in self._current_copies:
            self._check_answer(copy.call, answer)
        value = answer.value
        if copy.program is None:
            copy.program = _rank_program(self._seed, answer.position, answer.value, self._rounds)
            value = None  # A generator that has not started can be sent nothing else.
        seconds = copy.max_seconds_between_calls * self._rng.random()
        try:
            copy.call = copy.program.send(value)
        except StopIteration as returned:
            self._clock.after(seconds, launcher.executor.finish, copy.slot, returned.value)
        else:
            self._clock.after(seconds, self._make_call, launcher, answer.id)

    def _make_call(self, launcher: SimulatedProcess, id: int) -> None:
        copy = self._copies[launcher, id]
        if launcher.executor.is_running(copy.slot):
            launcher.post(e.DataspaceCalled(id, copy.call))

    # What the tree asks of its Environment and tells its Observer.

    def plan_attempt(self, process: SimulatedProcess, order: e.StartBatch, block: Block, id: int) -> AttemptPlan:
        assert (process, id) not in self._copies, "a copy started twice"
        self._copies[process, id] = _RunningCopy(order.slot, self._rng.choice([0.001, 0.1, 0.5, 0.5, 5.0]))
        self._clock.after(self._rng.uniform(0, 0.5), self._make_call, process, id)
        return AttemptPlan(math.inf, kill_seconds=self._rng.random() ** 4)  # It runs until its program returns.

    def _check_turn(self, process: SimulatedProcess, events: list[e.Event], actions: list[e.Action]) -> None:
        super()._check_turn(process, events, up_to_exit(actions))

    def _on_action(self, process: SimulatedProcess, action: e.Action) -> None:
        match action:
            case e.AnswerDataspaceCall():
                self._on_answer(process, action)
            case e.WriteStatus():
                self._counts = action.counts
            case e.Write(record=CopyPlaced(copy=id)):
                self._current_copies.add(id)
            case e.Write(record=Ended(failure=failure)) if failure:
                assert failure.cause == "lost", f"the group has failed: {failure}"
                # The resumed run starts the group afresh.
                self._answers = {}
                self._current_copies = set()
            case e.SendReplies():
                assert "diverged" not in str(action.replies), "a copy has diverged"
