"""This module runs a graph of functions whose results lie on nodes, and are lost with them, under one seed's faults.

- Every input that a task loads, and every result that the client reads, is the right one.
- The client is told of a kept result only once the run directory has it, and a run that is done lacks none.
- With no faults, each task runs once, and every result with `keep=False` is freed once nothing refers to it.
"""

from collections import Counter
from collections.abc import Callable
from random import Random

from msgspec import Struct

from covey.core import events as e
from covey.model import client_messages as r
from covey.model.journal_records import Submitted
from covey.model.nodes import ROOT
from covey.model.task_spec import Block, Context, Failure, Function, Submission, Template
from covey.model.value_refs import result_id_of
from fault_testing.fake_executor import AttemptPlan
from fault_testing.fake_stores import FakeStores
from fault_testing.fault_injector import FaultInjector
from fault_testing.random_trees import draw_policies, draw_tree_config
from fault_testing.seeded_scenario import SeededScenario
from fault_testing.simulated_tree import SimulatedProcess, SimulatedTree

_CONTEXT = Context("context", b"/", {})
_RECENT = 5  # A task takes its inputs from so many of the newest.
_STEP_SECONDS = 0.25
_DEADLINE = 2000.0


class _Task(Struct):
    """One function of the graph. Its id is one more than its position, and its right result is its id."""

    inputs: list[int]
    keep: bool
    size: int
    seconds: float
    is_read: bool  # The client reads its result.


def _draw_graph(rng: Random) -> list[_Task]:
    share_kept = rng.choice([0.0, 0.3, 0.7, 1.0])
    tasks = []
    for id in range(1, rng.randint(3, 40)):
        earlier = range(max(1, id - _RECENT), id)
        inputs = rng.sample(earlier, min(len(earlier), rng.choice([0, 1, 1, 1, 2, 3])))
        size = rng.choice([0, 100_000, 100_000, 50_000_000])
        tasks.append(_Task(inputs, rng.random() < share_kept, size, rng.choice([0.001, 0.1, 1.0]), rng.random() < 0.2))
    tasks[-1].is_read = True
    return tasks


class _Program:
    """Acts as the client of one root. It submits what the journal lacks, and reads the results that it wants."""

    def __init__(self, rng: Random, tree: SimulatedTree, stores: FakeStores, tasks: list[_Task]) -> None:
        self.root = tree.root
        self._rng = rng
        self._tree = tree
        self._stores = stores
        self._tasks = tasks
        records = (record for record in tree.records_of(ROOT) if isinstance(record, Submitted))
        self._submitted = sum(len(record.submissions) for record in records)
        self._results: dict[int, bytes] = {}
        self._unread = {id for id, task in enumerate(tasks, 1) if task.is_read}
        self._has_closed = False
        self._number = tree.add_client(lambda action: tree.clock.after(0.001, self._on_replies, action))
        self._send(r.DefineContext(_CONTEXT))
        for id in sorted(self._unread):
            if id <= self._submitted:  # As a resumed driver does, it starts from what the journals have.
                self._send(r.Remake(id, stores.journalled(id) or b"none") if rng.random() < 0.2 else r.Watch(id, id))

    @property
    def has_read_all(self) -> bool:
        return not self._unread

    def _send(self, request: r.Request) -> None:
        self._tree.clock.after(0.001, self.root.post, e.ClientSent(self._number, [request]))

    def step(self, may_close: bool) -> None:
        """Submit a few tasks, read what has come, and let go of the results that are of no more use."""
        new = self._tasks[self._submitted :][: self._rng.choice([0, 1, 3, 40])]
        if new:
            self._send(r.Submit([self._submission(task) for task in new]))
            self._submitted += len(new)
        for id in sorted(self._unread & self._results.keys()):
            if self._rng.random() < 0.3:
                self._read(id)
        wanted = self._unread.union(*(task.inputs for task in self._tasks[self._submitted :]))
        if unwanted := sorted(self._results.keys() - wanted):
            self._send(r.Release(unwanted, []))
            self._results = {id: value for id, value in self._results.items() if id in wanted}
        if may_close and self.has_read_all and not self._has_closed:
            self._has_closed = True
            self._send(r.Close(when_done=True))

    def _submission(self, task: _Task) -> Submission:
        template = Template(Function(b"", "step"), _CONTEXT.key, collect=True, keep=task.keep)
        return Submission(template, 1, [b"call"], inputs=tuple((id, self._results.get(id)) for id in task.inputs))

    def _read(self, id: int) -> None:
        content = self._stores.load(self._results[id])
        if content is None:
            self._send(r.Remake(id, self._results.pop(id)))
            return
        assert content == id, f"the client has read a wrong result of task {id}"
        self._unread.discard(id)

    def _on_replies(self, action: e.SendReplies) -> None:
        if not self.root.alive:
            return
        for reply in action.replies:
            assert not isinstance(reply, r.Refused), f"a sound request was refused: {reply}"
            if isinstance(reply, r.Results):
                self._results.update(enumerate(reply.values or (), reply.first))
                self._send(r.Seen(1))
            elif isinstance(reply, r.Answer) and reply.ended:
                self._results[reply.serial] = self._stores.journalled(reply.serial) or b"none"
            elif isinstance(reply, r.Failures):  # Faults have cost it too many attempts. A resume takes it up.
                self._send(r.Close(when_done=False))


class ValueScenario(SeededScenario):
    """Tests the core on the values and the faults of one seed."""

    def __init__(self, seed: int, with_faults: bool = True, log: Callable[[str], None] | None = None) -> None:
        super().__init__(seed, log)
        rng = self._rng
        self.tree = SimulatedTree(self._clock, draw_tree_config(rng), self, self, *draw_policies(rng))
        self.stores = FakeStores(rng, self.tree)
        self.faults = FaultInjector(rng, self.tree, self._log, self.stores.on_power_cut)
        self.tasks = _draw_graph(rng)
        self.successes: Counter[int] = Counter()  # Attempts that have found their inputs, by task id.
        self.missed_inputs = 0
        self._max_wake_seconds = rng.choice([0.0, 0.0005, 0.02])
        self._is_done = False
        self._earliest_close = self._schedule_early_faults() if with_faults else 0.0

    def run(self) -> None:
        """Run to the end. A failed check raises AssertionError, and whatever the core raises is let through."""
        tree, clock = self.tree, self._clock
        self._log(f"{tree.config!r} {self.tasks!r}")
        program = self._start()
        while tree.root.alive or not (self._is_done and program.has_read_all and not self.stores.has_had_power_cut):
            assert clock.now < _DEADLINE, "the run does not end"
            if not tree.root.alive:
                clock.run(clock.now + self._rng.choice([0.0, 0.5, 4.0, 20.0]))
                program = self._start()
            may_close = clock.now > self._earliest_close
            if may_close:
                self.faults.clear_triggers()
            program.step(may_close and (bool(self.faults.injected) or self._is_at_rest()))
            clock.run(clock.now + _STEP_SECONDS)
        for id in range(1, len(self.tasks) + 1):
            assert not self.stores.lacks(self.stores.journalled(id) or b""), f"the result of task {id} was not kept"
        if not self.faults.injected:
            assert set(self.successes.values()) == {1} and not self.missed_inputs, "a task has run again for nothing"

    def _is_at_rest(self) -> bool:
        """Return whether every task has started, and the nodes have been told to free all that they can."""
        return len(self.successes) == len(self.tasks) and not self.stores.holds_unkept_values()

    def _start(self) -> _Program:
        self._log("START")
        self._is_done = False
        self.stores.has_had_power_cut = False
        self.tree.start(self.stores.note_what_is_not_kept)
        return _Program(self._rng, self.tree, self.stores, self.tasks)

    # What the tree asks of its Environment and tells its Observer.

    def plan_attempt(self, process: SimulatedProcess, order: e.StartBatch, block: Block, id: int) -> AttemptPlan:
        task = self.tasks[id - 1]
        for maker, given in zip(task.inputs, block.inputs or (), strict=True):
            value = self.stores.journalled(maker) if result_id_of(given) else given
            content = self.stores.load(value or b"")
            if content is None:
                self.missed_inputs += 1
                return AttemptPlan(0.001, failure=Failure("lost", lost_value=value or given))
            assert content == maker, f"task {id} has got a wrong input"
        self.successes[id] += 1
        return AttemptPlan(task.seconds, self.stores.store(process, id, block.epoch, task.size, task.keep))

    def _on_action(self, process: SimulatedProcess, action: e.Action) -> None:
        match action:
            case e.SendUp() | e.SendDown():
                self.faults.on_packet_sent(process, action.packet)
            case e.SendReplies():
                told = (value for each in action.replies if isinstance(each, r.Results) for value in each.values or ())
                assert not any(map(self.stores.was_never_kept, told)), "a client was told of a result too early"
            case e.WriteStatus():
                self._is_done = action.counts.state == "done"
            case _:
                self.stores.perform(process, action)
