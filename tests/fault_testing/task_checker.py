"""This module checks what must hold for every task, whatever faults there are.

- A task starts at most once in each epoch, with its own parameters, and after the tasks that it depends on.
- It ends exactly once, in its newest epoch, and with an outcome that something which happened justifies.
- A result that a client has got in bulk is the one that is accepted, although the root journals that later.
- A success is never repeated because a manager or the root has died.
- No more of a named resource is in use than there is.
- Clients are told the outcomes that the root has recorded, and replaying the journals gives those outcomes too.

The checker keeps its own records, task by task, from what processes do. It shares no code with the core's on purpose,
so that one mistake cannot be made in both.
"""

from collections import Counter
from collections.abc import Callable

import msgspec
from msgspec import Struct

from covey.core import events as e
from covey.core.manager.health import RESTARTS
from covey.core.task_table import TaskTable
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.model.commands import params_of
from covey.model.id_masks import decode_values, ids_in, unpack_mask
from covey.model.journal_records import Ended, Finished, Record, Requeued, RunCounts, Submitted, state_of
from covey.model.nodes import LOSSES, ROOT, Node
from covey.model.task_spec import Block, Needs, Span
from covey.model.value_refs import result_of
from fault_testing.fake_executor import AttemptPlan
from fault_testing.lease_checker import LeaseChecker
from fault_testing.random_tasks import RandomTasks, TaskArray, expected_result
from fault_testing.simulated_tree import SimulatedProcess, SimulatedTree

_encode = msgspec.msgpack.Encoder().encode
_decode_packet = msgspec.msgpack.Decoder(m.Packet).decode
_decode_record = msgspec.msgpack.Decoder(Record).decode

_Slot = tuple[SimulatedProcess, int]
"""A launcher, and the number of one of its slots."""


class _StartedAttempt(Struct):
    """Says where an attempt was started, and how it was to go."""

    launcher: SimulatedProcess
    slot: int
    needs: Needs
    plan: AttemptPlan


class TaskChecker:
    """Watches every turn, every start of a task and every reply to a client. A failed check raises AssertionError."""

    def __init__(self, tree: SimulatedTree, tasks: RandomTasks, has_spared_launchers: Callable[[], bool]) -> None:
        self._tree = tree
        self._has_spared_launchers = has_spared_launchers
        self._tasks = tasks
        self.counts = RunCounts()  # The root last published these.

        # These follow the root's journal. The key is the task's id.
        self.ended: dict[int, Ended] = {}
        self._arrays: dict[int, TaskArray] = {}
        self._epochs: dict[int, int] = {}
        self._ended_by: dict[int, SimulatedProcess] = {}  # The value is an incarnation of the root.
        self._results_ever_accepted: set[bytes] = set()

        # These follow what the root does with reports that it holds.
        self.told_in_bulk: dict[int, int] = {}  # By id, the epoch of the result.
        self.most_held = 0  # The most successes that it has counted and not yet journalled.

        # These follow what the root publishes of its nodes.
        self._outages: list[frozenset[str]] = [frozenset()]  # The launchers that were out of service, time after time.
        self._first_outage: dict[int, int] = {}  # By id, the position in that list when it was last handed out.
        self._said_to_be_stranded: list[int] = []  # These are checked once the root has published its nodes.

        # These follow what clients have asked for.
        self.released: set[int] = set()  # Others may use the cores of these tasks.
        self._cancelled: set[int] = set()

        # These follow what launchers do.
        self.attempts: dict[tuple[int, int], _StartedAttempt] = {}  # The key is the id and the epoch.
        self._killed: set[_Slot] = set()
        self._using_named_resources: dict[_Slot, tuple[int, int]] = {}  # The value is a key of `attempts`.
        self._leases = LeaseChecker(self.released)

    @property
    def run_is_over(self) -> bool:
        return self.counts.state in ("done", "failed")

    def forget_counts(self) -> None:
        """Forget what the root last published, since the run has to be resumed."""
        self.counts = RunCounts()

    # What processes do.

    def on_turn(self, process: SimulatedProcess, events: list[e.Event], actions: list[e.Action]) -> None:
        for event in events:
            if isinstance(event, e.BatchProgressed) and event.then == "over":
                self._leases.on_batch_over(process, event.slot)
        for action in actions:
            if isinstance(action, e.Exit):
                assert "policy" not in action.reason, action.reason
                return
            self._on_action(process, action)
        if self._said_to_be_stranded:
            assert process.actions_until_crash is not None, "the root has failed tasks, and has not published that"
            self._said_to_be_stranded.clear()
        if actions:
            process.machine.check()

    def _on_action(self, process: SimulatedProcess, action: e.Action) -> None:
        match action:
            case e.SendUp() | e.SendDown():
                assert _decode_packet(_encode(action.packet)) == action.packet, "a packet does not survive encoding"
            case e.Write():
                assert _decode_record(_encode(action.record)) == action.record, "a record does not survive encoding"
                if process.name == ROOT:
                    self._check_record(action.record, process)
                    self._apply_record(action.record, process)
            case e.StartBatch():
                self._leases.on_batch_started(process, action)
            case e.KillTask():
                self._killed.add((process, action.slot))
            case e.SendReplies():
                for reply in action.replies:
                    if isinstance(reply, r.BulkResults):
                        self._check_bulk_results(reply)
            case e.WriteStatus():
                self.counts = action.counts
                self._check_counts()
                self._check_stranded(action.nodes)

    def _check_stranded(self, nodes: list[Node] | None) -> None:
        """Check that each task which was failed for want of nodes fitted none of those that were left, at some time."""
        if nodes is not None:
            self._outages.append(frozenset(node.name for node in nodes if node.state in ("lost", "sick", "stopped")))
            for node in nodes:
                if node.state == "sick":
                    there = (attempt for attempt in self.attempts.values() if attempt.launcher.name == node.name)
                    assert any(map(self._fails, there)), f"{node.name} was set aside, and no task has failed on it"
        while self._said_to_be_stranded:
            id = self._said_to_be_stranded.pop()
            needs = self._arrays[id].template.needs
            outages = self._outages[self._first_outage[id] :]
            is_stranded = self._fits_the_nodes(needs) and not all(self._fits_the_nodes(needs, out) for out in outages)
            assert is_stranded, f"nothing justifies that task {id} was failed as lost"

    def _check_counts(self) -> None:
        counts = self.counts
        ended = Counter(state_of(record.failure) for record in self.ended.values())
        assert (counts.failed, counts.cancelled) == (ended["failed"], ended["cancelled"])
        held = counts.done - ended["done"]
        if held:
            unaccepted = [id for id in self._epochs if id not in self.ended and self._has_proof_of_success(id)]
            assert 0 < held <= len(unaccepted), "the root counts successes that there have not been"
            self.most_held = max(self.most_held, held)
        assert counts.waiting >= 0
        assert counts.waiting + counts.running + held == len(self._arrays) - len(self.ended)

    def _check_bulk_results(self, reply: r.BulkResults) -> None:
        for id, value in zip(ids_in(reply.first, unpack_mask(reply.done)), decode_values(reply.values), strict=True):
            assert self._arrays[id].template.bulk, f"task {id} is no item of a map"
            assert self._has_proof_of_success(id), f"no journal has the result of task {id} that a client is told"
            assert value == expected_result(id, self._epochs[id]), f"task {id} has a wrong result"
            self.told_in_bulk[id] = self._epochs[id]

    # The start of a task.

    def on_task_started(
        self, launcher: SimulatedProcess, order: e.StartBatch, block: Block, id: int, plan: AttemptPlan
    ) -> None:
        array = self._tasks.arrays[block.template.name]
        assert params_of(block, id - block.first) == [b"%d" % (id - array.first)], f"task {id} got another's argument"
        assert order.context.key == array.template.context, f"task {id} got another's context"
        assert (id, block.epoch) not in self.attempts, f"task {id} started twice in epoch {block.epoch}"
        self.attempts[id, block.epoch] = _StartedAttempt(launcher, order.slot, block.template.needs, plan)
        for dependency in array.after:
            for needed in dependency.ids:
                assert self._has_succeeded(needed), f"task {id} started before task {needed} had succeeded"
        for dependency, value in zip(array.inputs, block.inputs or [], strict=True):
            self._check_input(id, dependency.ids.start, value)
        if block.template.needs.resources:
            self._using_named_resources[launcher, order.slot] = (id, block.epoch)
            self._check_named_resources()

    def _check_input(self, id: int, needed: int, value: bytes) -> None:
        """Check that an input is a reference to the needed task's result that can be followed, or is that result."""
        if value == result_of(needed):
            assert self._has_succeeded(needed), f"task {id} cannot read its input"
            assert self._is_journalled(needed, self.ended[needed].epoch), f"task {id} cannot read its input"
        else:
            assert value in self._results_ever_accepted, f"task {id} got a wrong input"
            assert value.startswith(b"\x80%d@" % needed), f"task {id} got a wrong input"

    def _check_named_resources(self) -> None:
        """Check the amounts in use. An attempt that the root has given up for lost cannot be counted, there or here."""
        used: Counter[str] = Counter()
        for (launcher, slot), (id, epoch) in list(self._using_named_resources.items()):
            if not launcher.executor.is_running(slot):
                del self._using_named_resources[launcher, slot]
            elif self._epochs.get(id) == epoch and id not in self.ended:
                used.update(dict(self.attempts[id, epoch].needs.resources))
        totals = dict(self._tree.config.resources)
        for name, amount in used.items():
            total = totals[name] if name in totals else _total_of_throttle(name)
            assert amount <= total, f"more of {name} is in use than there is"

    # What the root decides.

    def _check_record(self, record: Record, root: SimulatedProcess) -> None:
        if isinstance(record, Ended):
            for id in range(record.first, record.end):
                assert id not in self.ended, f"task {id} ended twice"
                assert record.epoch == self._epochs[id], f"task {id} ended in a stale epoch"
                if id in self.told_in_bulk:
                    assert not record.failure, f"task {id} has failed, and a client has its result"
                assert self._is_justified(id, record), f"nothing justifies {record} for task {id}"
        elif isinstance(record, Requeued):
            for id in range(record.first, record.end):
                assert record.epoch > self._epochs[id], f"task {id} was handed out again in an old epoch"
                assert id not in self.told_in_bulk, f"task {id} was handed out again, and a client has its result"
                if self._has_proof_of_success(id) and not self._may_have_given_up_a_manager():
                    assert not self._has_spared_launchers(), f"task {id} had succeeded, and was handed out again"
                if id in self.ended:
                    assert self._may_run_again(id, root), f"task {id} had ended, and was handed out again"

    def _may_run_again(self, id: int, root: SimulatedProcess) -> bool:
        """Return whether this root may take up an ended task. Only a later root may, after a failure or a loss."""
        if self._ended_by[id] is root:
            return False
        ended = self.ended[id]
        if ended.failure:
            return ended.failure.cause != "cancelled"
        return not self._is_journalled(id, ended.epoch)

    def _is_justified(self, id: int, record: Ended) -> bool:
        """Return whether something has happened that gives this task the outcome that the root is recording."""
        array = self._arrays[id]
        if record.failure is None:
            attempt = self.attempts.get((id, record.epoch))
            return attempt is not None and attempt.plan.failure is None and self._is_journalled(id, record.epoch)
        match record.failure.cause:
            case "cancelled":
                return id in self._cancelled
            case "halted":
                return array.max_failures > 0
            case "dependency":
                needed = (each for dependency in (*array.after, *array.inputs) for each in dependency.ids)
                return any(each in self.ended and not self._has_succeeded(each) for each in needed)
            case "unfit":
                return not self._fits_the_nodes(array.template.needs) or self._exceeds_a_total(array.template.needs)
            case "lost":
                if len(self._attempts_of(id)) < LOSSES:
                    self._said_to_be_stranded.append(id)
                return True
            case _:
                failed = [attempt for attempt in self._attempts_of(id) if self._fails(attempt)]
                return (id, record.epoch) in self.attempts and len(failed) > array.template.retries

    def _attempts_of(self, id: int) -> list[_StartedAttempt]:
        return [attempt for (each, _), attempt in self.attempts.items() if each == id]

    def _fails(self, attempt: _StartedAttempt) -> bool:
        return bool(attempt.plan.failure) or (attempt.launcher, attempt.slot) in self._killed

    def _fits_the_nodes(self, needs: Needs, without: frozenset[str] = frozenset()) -> bool:
        one_rank = Needs(needs.cores, needs.gpus, needs.memory)
        specs = [spec for name, spec in self._tree.specs.items() if name not in without]
        capacities = [spec.hardware.capacity for spec in specs if spec.hardware]
        ranks_by_node = sorted((capacity.slots(one_rank) for capacity in capacities), reverse=True)
        usable = [ranks for ranks in ranks_by_node if ranks]
        if needs.nodes:
            usable = usable[: needs.nodes]
        return len(usable) >= needs.nodes and sum(usable) >= (needs.ranks or 1)

    def _exceeds_a_total(self, needs: Needs) -> bool:
        totals = dict(self._tree.config.resources)
        return any(name in totals and amount > totals[name] for name, amount in needs.resources)

    def _apply_record(self, record: Record, root: SimulatedProcess) -> None:
        if isinstance(record, Submitted):
            self._apply_submitted(record)
        elif isinstance(record, Requeued):
            for id in range(record.first, record.end):
                self._epochs[id] = record.epoch
                self._first_outage[id] = len(self._outages) - 1
                self.ended.pop(id, None)
        elif isinstance(record, Ended):
            for id in range(record.first, record.end):
                self.ended[id] = record
                self._ended_by[id] = root
                if record.failure is None:
                    self._results_ever_accepted.add(expected_result(id, record.epoch))

    def _apply_submitted(self, record: Submitted) -> None:
        first = record.first
        assert first == len(self._arrays) + 1, "ids are not consecutive"
        for submission in record.submissions:
            array = self._tasks.arrays[submission.template.name]
            array.first = first
            for id in range(first, first + submission.count):
                self._arrays[id] = array
                self._first_outage[id] = len(self._outages) - 1
                self._epochs[id] = record.epoch
            first += submission.count

    def _has_succeeded(self, id: int) -> bool:
        return id in self.ended and self.ended[id].failure is None

    def _may_have_given_up_a_manager(self) -> bool:
        """Return whether a manager has died so often that it may be lost, with all that its launchers could prove."""
        managers = (name for name, spec in self._tree.specs.items() if name != ROOT and not spec.hardware)
        return any(len(self._tree.incarnations[name]) > RESTARTS for name in managers)

    def _has_proof_of_success(self, id: int) -> bool:
        """Return whether a launcher has journalled that this task has succeeded in its present epoch."""
        record = self._record_of(id, self._epochs[id]) if (id, self._epochs[id]) in self.attempts else None
        return record is not None and not record.failure

    def _is_journalled(self, id: int, epoch: int) -> bool:
        """Return whether the launcher that ran this attempt has its outcome in its journal."""
        return self._record_of(id, epoch) is not None

    def _record_of(self, id: int, epoch: int) -> Finished | None:
        for record in reversed(self.attempts[id, epoch].launcher.journal):
            if isinstance(record, Finished) and record.epoch == epoch and record.first <= id < record.end:
                return record
        return None

    # What clients ask, and are told.

    def on_request(self, request: m.Cancel | m.ReleaseCores) -> None:
        affected = self.released if isinstance(request, m.ReleaseCores) else self._cancelled
        for first, end in request.spans:
            affected.update(range(first, end))

    def check_outcomes_told(self, reply: r.Results | r.Failures) -> None:
        """Check that a client is told the outcomes that the root has recorded."""
        for id in range(reply.first, reply.end):
            if id not in self.ended and not self._tree.root.alive:
                continue  # A power cut has undone it.
            ended = self.ended[id]
            if isinstance(reply, r.Failures):
                assert ended.failure == reply.failure, f"a client was told a wrong failure of task {id}"
            elif self._arrays[id].template.collect:
                assert ended.failure is None and reply.values, f"a client was told no result of task {id}"
                told = reply.values[id - reply.first]
                assert told == expected_result(id, ended.epoch), f"task {id} has a wrong result"

    def check_wait_answer(self, span: Span, succeeded: bool) -> None:
        """Check that a client's wait ends only once its tasks have, and says rightly whether they all succeeded."""
        if not self._tree.root.alive:
            return
        ids = range(*span)
        assert all(id in self.ended for id in ids), f"the wait for {span} ended early"
        assert succeeded == all(self._has_succeeded(id) for id in ids), f"the wait for {span} was misinformed"

    # The journals.

    def on_power_cut(self) -> None:
        """Forget what the root's journals have lost. Even a run that had just ended has to be resumed."""
        self.forget_counts()
        for array in self._arrays.values():
            array.first = 0
        self._arrays = {}
        self._epochs = {}
        self.ended = {}
        for root in self._tree.incarnations[ROOT]:
            for record in root.journal:
                self._apply_record(record, root)
        told = self.told_in_bulk.items()
        self.told_in_bulk = {
            id: epoch for id, epoch in told if self._epochs.get(id) == epoch and self._has_proof_of_success(id)
        }

    def check_replay(self) -> None:
        """Check that the journals give the live state, and beyond it only successes that the root has yet to hear."""
        replayed = self._tree.replay()
        unheard = {id for record in replayed.adopted for id in range(record.first, record.end)}
        outcomes = {
            id: record for first, end, record in replayed.ended for id in range(first, end) if id not in unheard
        }
        assert outcomes == self.ended, "the journals give other outcomes than the root had"
        self._check_task_table(replayed.tasks, unheard)
        blocks = [block for block, _ in replayed.blocks(1, replayed.next_id)]
        epochs = {id: block.epoch for block in blocks for id in range(block.first, block.end)}
        assert epochs == self._epochs, "the journals give other epochs than the root had"
        if self.run_is_over:
            assert len(self.ended) == len(self._arrays), "the run is over, and a task has not ended"
            assert replayed.run_counts(self.counts.state) == self.counts, (
                "the journals give other counts than the root had"
            )

    def _check_task_table(self, table: TaskTable, unheard: set[int]) -> None:
        """Check that the same tasks have ended in the replayed table as here, and in the same states."""
        assert table.next_id == len(self._arrays) + 1, "the journals give other tasks than the root had"
        expected: dict[int, str] = dict.fromkeys(unheard, "done")
        expected.update({id: state_of(record.failure) for id, record in self.ended.items()})
        states = {id: state.value for first, end, state in table.states(1, table.next_id) for id in range(first, end)}
        ended = {id: state for id, state in states.items() if state in ("done", "failed", "cancelled")}
        assert ended == expected, "the replayed task table has other states than the root had"


def _total_of_throttle(name: str) -> int:
    """Return how many tasks an array's throttle lets run. The root names that of "%2" for its first task: "%2@45"."""
    total, _, _ = name.removeprefix("%").partition("@")
    return int(total)
