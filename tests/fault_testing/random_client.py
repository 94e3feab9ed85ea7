"""This module simulates a client that submits, cancels, watches and waits at random, and checks what it is told."""

from collections import deque
from random import Random

from covey.core.events import ClientLeft, ClientSent, SendReplies
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.model.commands import pack_params
from covey.model.id_masks import ids_in, unpack_mask
from covey.model.task_spec import Context, Span, Submission
from fault_testing.random_tasks import Dependency, RandomTasks, TaskArray
from fault_testing.simulated_tree import SimulatedTree
from fault_testing.task_checker import TaskChecker

# A random number between 0 and 1 picks the first of these steps that it is below. Above them all, the client leaves.
_SUBMIT_BELOW = 0.65
_CANCEL_OR_RELEASE_BELOW = 0.86
_WATCH_BELOW = 0.92
_WAIT_BELOW = 0.98

_RECENT = 4
"""A client only refers to this many of the newest arrays, since those are the likeliest to be unfinished."""


class RandomClient:
    """Acts as one client of one incarnation of the root. Requests and replies are late, but never lost or reordered."""

    def __init__(self, rng: Random, tree: SimulatedTree, tasks: RandomTasks, checker: TaskChecker) -> None:
        self._rng = rng
        self._tree = tree
        self._tasks = tasks
        self._checker = checker
        self._root = tree.root
        self._left = False
        self._latency = rng.choice([0.0002, 0.05])
        self._context = f"context{rng.randrange(3)}"

        self._own_arrays: dict[TaskArray, int] = {}  # The value is the first task, in this client's own numbering.
        self._own_task_count = 0
        self._unacknowledged: deque[TaskArray] = deque()  # Each is the first array of a Submit.
        self._owed_outcomes: set[int] = set()
        self._results: dict[int, bytes] = {}

        self._serial = 0
        self._open_questions: dict[int, r.Wait | r.Watch] = {}  # The key is the serial.
        self._asked_about: set[int] = set()

        self._number = tree.add_client(lambda action: tree.clock.after(self._latency, self._on_replies, action))
        self.send(r.DefineContext(Context(self._context, b"/", {})))

    @property
    def is_connected(self) -> bool:
        """Whether the client has not left, and its root is still the newest."""
        return not self._left and self._root is self._tree.root

    # Requests.

    def send(self, request: r.Request) -> None:
        self._tree.clock.after(self._latency, self._root.post, ClientSent(self._number, [request]))

    def act(self) -> None:
        """Take one random step."""
        rng = self._rng
        journalled = [array for array in self._tasks.arrays.values() if array.first]
        recent = journalled[-_RECENT:]
        chance = rng.random()
        if chance < _SUBMIT_BELOW or not recent:
            self._submit(recent)
            return
        array = rng.choice(recent)
        first = array.first + rng.randrange(array.count)
        span = (first, rng.randint(first + 1, array.first + array.count))
        if chance < _CANCEL_OR_RELEASE_BELOW:
            self._cancel_or_release(span)
        elif chance < _WAIT_BELOW:
            can_watch = array not in self._own_arrays and first not in self._asked_about
            self._watch_or_wait(span, watch=can_watch and chance < _WATCH_BELOW)
        else:
            self._left = True
            self._tree.clock.after(self._latency, self._root.post, ClientLeft(self._number))

    def _cancel_or_release(self, span: Span) -> None:
        kill = m.Cancel([span], "kill")
        withdraw = m.Cancel([span], "withdraw")
        requests: list[m.Cancel | m.ReleaseCores] = [kill, kill, withdraw, withdraw, m.ReleaseCores([span])]
        request = self._rng.choice(requests)
        self._checker.on_request(request)
        self.send(request)

    def _watch_or_wait(self, span: Span, *, watch: bool) -> None:
        """Watch the span's first task, or else wait for the span or for the whole run."""
        first, _ = span
        self._serial += 1
        question: r.Wait | r.Watch
        if watch:
            question = r.Watch(self._serial, first)
        else:
            spans = self._rng.choice([None, [span]])
            question = r.Wait(self._serial, spans)
        self._asked_about.add(first)
        self._open_questions[self._serial] = question
        self.send(question)

    def _submit(self, recent: list[TaskArray]) -> None:
        """Submit up to three arrays, which may depend on these recent ones and on the client's own."""
        rng = self._rng
        collect = rng.random() < 0.6
        max_failures = self._tasks.draw_max_failures()
        arrays = [self._tasks.draw_array(self._context, collect) for _ in range(rng.randint(1, 3))]
        submissions = []
        for array in arrays:
            array.max_failures = max_failures
            recent_own = list(self._own_arrays)[-_RECENT:]
            self._draw_dependencies(array, recent + recent_own)
            submissions.append(self._submission_of(array))
            self._own_arrays[array] = self._own_task_count + 1
            self._own_task_count += array.count
        self._unacknowledged.append(arrays[0])
        self.send(r.Submit(submissions, max_failures))

    def _draw_dependencies(self, array: TaskArray, candidates: list[TaskArray]) -> None:
        rng = self._rng
        count = min(len(candidates), rng.choice([0, 0, 0, 1, 1, 2]))
        for other in rng.sample(candidates, count):
            offset = rng.randrange(other.count)
            if other.template.collect and rng.random() < 0.5:
                array.inputs.append(Dependency(other, offset))
            else:
                array.after.append(Dependency(other, offset, rng.randint(1, other.count - offset)))

    def _submission_of(self, array: TaskArray) -> Submission:
        """Return the array as it is sent. Each task's parameter is its offset, either listed or given as an index."""
        after = tuple((self._id_to_send(each), each.length) for each in array.after)
        inputs = tuple((self._id_to_send(each), self._known_result(each)) for each in array.inputs)
        if self._rng.random() < 0.5:
            args = [pack_params([b"%d" % offset]) for offset in range(array.count)]
            return Submission(array.template, array.count, args=args, after=after, inputs=inputs)
        return Submission(array.template, array.count, index=(0, 1), after=after, inputs=inputs)

    def _id_to_send(self, dependency: Dependency) -> int:
        """Return the id of a dependency's first task. A client names its own tasks by negative numbers."""
        if dependency.array in self._own_arrays:
            return -(self._own_arrays[dependency.array] + dependency.offset)
        return dependency.ids.start

    def _known_result(self, dependency: Dependency) -> bytes | None:
        if not dependency.array.first:
            return None
        return self._results.get(dependency.ids.start)

    # Replies.

    def _on_replies(self, action: SendReplies) -> None:
        replies = action.replies
        root_has_crashed = not self._root.alive and not any(isinstance(reply, r.Closed) for reply in replies)
        if root_has_crashed:
            self._left = True
        if self._left:
            return
        for reply in replies:
            self._on_reply(reply)
        to_acknowledge = [reply for reply in replies if isinstance(reply, r.Results | r.BulkResults | m.Printed)]
        if to_acknowledge:
            self.send(r.Seen(len(to_acknowledge)))

    def _on_reply(self, reply: r.Reply) -> None:
        assert not isinstance(reply, r.Refused), f"a sound request was refused: {reply}"
        if self._root is not self._tree.root:
            return  # What an earlier root says may have been undone since.
        match reply:
            case r.Accepted():
                self._on_accepted(reply)
            case r.Results() | r.Failures():
                self._on_outcomes(reply)
            case r.BulkResults():
                self._note_told(set(ids_in(reply.first, unpack_mask(reply.done))))
            case r.Answer():
                self._on_answer(reply)
            case r.Closed() if not reply.reason:
                assert not self._owed_outcomes, f"a client never heard of tasks {sorted(self._owed_outcomes)}"

    def _on_accepted(self, reply: r.Accepted) -> None:
        first_array = self._unacknowledged.popleft()
        assert first_array.first == reply.first, "a submission was acknowledged before it was journalled"
        acknowledged = list(self._own_arrays)
        if self._unacknowledged:
            del acknowledged[acknowledged.index(self._unacknowledged[0]) :]
        for array in acknowledged:
            if array.first >= reply.first and array.template.collect:
                self._owed_outcomes.update(array.ids)

    def _note_told(self, ids: set[int]) -> None:
        assert ids <= self._owed_outcomes, f"a client was told twice, or unasked, of tasks {sorted(ids)}"
        self._owed_outcomes -= ids

    def _on_outcomes(self, reply: r.Results | r.Failures) -> None:
        self._note_told(set(range(reply.first, reply.end)))
        self._checker.check_outcomes_told(reply)
        if isinstance(reply, r.Results) and reply.values:
            self._results.update(enumerate(reply.values, reply.first))

    def _on_answer(self, reply: r.Answer) -> None:
        question = self._open_questions.pop(reply.serial)
        if isinstance(question, r.Watch) and not reply.ended:
            self._owed_outcomes.add(question.id)
        elif isinstance(question, r.Wait) and question.spans:
            self._checker.check_wait_answer(question.spans[0], reply.succeeded)
