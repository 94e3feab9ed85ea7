"""Simulated clients, which submit, cancel, watch and wait at seeded moments."""

from collections import deque
from random import Random

from covey.core.events import ClientLeft, ClientSent, SendReplies
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.model.commands import pack_params
from covey.model.task_spec import Context, Submission
from covey.sim.checks import Checks
from covey.sim.workload import SimTask, Workload
from covey.sim.world import World


class Connection:
    """One client of one incarnation of the root. Requests and replies are late, but never lost or out of order."""

    def __init__(self, rng: Random, world: World, workload: Workload, checks: Checks) -> None:
        self._rng, self._world, self._workload, self._checks = rng, world, workload, checks
        self.root = world.root
        self.left = False
        self._number = len(world.clients)
        self._latency = rng.choice([0.0002, 0.05])
        self._context = f"context{rng.randrange(3)}"
        self._own: dict[SimTask, int] = {}  # the first task of each, in its own numbering
        self._count = self._serials = 0
        self._unanswered: deque[SimTask] = deque()
        self._values: dict[int, bytes] = {}
        self._expected: set[int] = set()  # tasks whose outcome it is owed
        self._questions: dict[int, r.Wait | r.Watch] = {}
        self._watched: set[int] = set()
        world.clients.append(lambda tell: world.clock.after(self._latency, self._on_told, tell))
        self.send(r.DefineContext(Context(self._context, b"/", {})))

    def send(self, request: r.Request) -> None:
        self._world.clock.after(self._latency, self.root.post, ClientSent(self._number, [request]))

    def act(self) -> None:
        rng = self._rng
        known = [job for job in self._workload.jobs.values() if job.first]
        choice = rng.random()
        if choice < 0.65 or not known:
            self._submit(known)
            return
        job = rng.choice(known[-4:])
        first = job.first + rng.randrange(job.count)
        span = first, rng.randint(first + 1, job.first + job.count)
        if choice < 0.86:
            kill, withdraw = m.Cancel([span], "kill"), m.Cancel([span], "withdraw")
            requests: list[m.Cancel | m.ReleaseCores] = [kill, kill, withdraw, withdraw, m.ReleaseCores([span])]
            request = rng.choice(requests)
            self._checks.marked(span, request)
            self.send(request)
        elif choice < 0.98:
            self._serials += 1
            watchable = choice < 0.92 and job not in self._own and first not in self._watched
            question = r.Watch(self._serials, first) if watchable else r.Wait(self._serials, rng.choice([None, [span]]))
            self._watched.add(first)
            self._questions[self._serials] = question
            self.send(question)
        else:
            self.left = True
            self._world.clock.after(self._latency, self.root.post, ClientLeft(self._number))

    def _submit(self, known: list[SimTask]) -> None:
        rng = self._rng
        collect = rng.random() < 0.6
        max_failures = rng.choice([1, 2, 9]) if rng.random() < self._workload.caution else 0
        jobs = [self._workload.draw_job(self._context, collect) for _ in range(rng.randint(1, 3))]
        tasks = []
        for job in jobs:
            job.max_failures = max_failures
            earlier = [*known[-4:], *list(self._own)[-4:]]
            for other in rng.sample(earlier, min(len(earlier), rng.choice([0, 0, 0, 1, 1, 2]))):
                offset = rng.randrange(other.count)
                if other.template.collect and rng.random() < 0.5:
                    job.inputs.append((other, offset))
                else:
                    job.after.append((other, offset, rng.randint(1, other.count - offset)))
            after = tuple((self._name(other, offset), count) for other, offset, count in job.after)
            inputs = tuple((self._name(o, n), self._values.get(o.first and o.first + n)) for o, n in job.inputs)
            args = [pack_params([b"%d" % n]) for n in range(job.count)] if rng.random() < 0.5 else None
            tasks.append(Submission(job.template, job.count, args, None if args else (0, 1), after, inputs))
            self._own[job] = self._count + 1
            self._count += job.count
        self._unanswered.append(jobs[0])
        self.send(r.Submit(tasks, max_failures))

    def _name(self, job: SimTask, offset: int) -> int:
        return -(self._own[job] + offset) if job in self._own else job.first + offset

    def _on_told(self, tell: SendReplies) -> None:
        if self.left or not (self.root.alive or any(isinstance(reply, r.Closed) for reply in tell.replies)):
            self.left = True
            return
        for reply in tell.replies:
            self._on_reply(reply)
        if bulk := sum(isinstance(reply, r.Results | m.Printed) for reply in tell.replies):
            self.send(r.Seen(bulk))

    def _on_reply(self, reply: r.Reply) -> None:
        assert not isinstance(reply, r.Refused), f"a sound request was refused: {reply}"
        if self.root is not self._world.root:
            return  # What it says may have been undone since.
        match reply:
            case r.Accepted():
                self._on_accepted(reply)
            case r.Results() | r.Failures():
                ids = set(range(reply.first, reply.end))
                assert ids <= self._expected, f"a client was told twice, or unasked: {reply}"
                self._expected -= ids
                self._checks.told(reply)
                if isinstance(reply, r.Results) and reply.values:
                    self._values.update(enumerate(reply.values, reply.first))
            case r.Answer():
                question = self._questions.pop(reply.serial)
                if isinstance(question, r.Watch) and not reply.ended:
                    self._expected.add(question.id)
                elif isinstance(question, r.Wait) and question.spans:
                    self._checks.answered(question.spans[0], reply.succeeded)
            case r.Closed() if not reply.reason:
                assert not self._expected, f"a client never heard of tasks {sorted(self._expected)}"

    def _on_accepted(self, reply: r.Accepted) -> None:
        assert self._unanswered.popleft().first == reply.first, "a submission was acknowledged before it was journalled"
        jobs = list(self._own)
        end = jobs.index(self._unanswered[0]) if self._unanswered else len(jobs)
        for job in jobs[:end]:
            if job.first >= reply.first and job.template.collect:
                self._expected.update(range(job.first, job.first + job.count))
