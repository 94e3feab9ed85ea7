"""One machine at a time, with the test playing all of its neighbours. Each call is one turn, and checks it."""

import pickle
from collections import Counter

from msgspec.structs import replace

from covey.core import events as e
from covey.core.bulk_reports import ReportBuffer
from covey.core.launcher.machine import Launcher
from covey.core.manager.machine import Manager
from covey.core.policy.runner import PolicyRunner
from covey.core.replay import ReplayedState
from covey.core.root.machine import Root
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.model.journal_records import TreeConfig
from covey.model.nodes import ROOT, Capacity, Hardware, Node, TreeSpec, plan_tree
from covey.model.task_spec import Block, Context, Failure, Function, Needs, Submission, Template
from covey.model.volunteer_nodes import ANY_VOLUNTEER

CONTEXT = Context("here", b"/", {})


def template(needs=None, name="f", **fields):
    return Template(Function(b"", name), CONTEXT.key, needs or Needs(), **fields)


def block(first, count=1, needs=None, epoch=0, **fields):
    return Block(template(needs, **fields), first, count, epoch=epoch)


def tasks(count=1, needs=None, after=(), inputs=(), **fields):
    return Submission(template(needs, **fields), count, after=after, inputs=inputs)


def failed(id, node, cause="exit", epoch=0, streak=1):
    return m.Failed(id, id + 1, epoch, Failure(cause, node=node), streak)


def in_bulk(done=(), started=(), results=False):
    """The report on these ids, which lie in one page. With `results`, each task has returned its id."""
    buffer = ReportBuffer()
    of = block(1, collect=results)
    for id in started:
        buffer.add_started(of, id, id + 1)
    for id in done:
        buffer.add_done(of, id, id + 1, [pickle.dumps(id)] if results else None)
    [report] = buffer.take()
    return report


def spans(blocks):
    return [(each.first, each.end) for each in blocks]


class Turn:
    """The actions of a turn, sorted by where they go."""

    def __init__(self, actions):
        self.actions = actions
        self.writes = [action.record for action in self.of(e.Write)]
        self.up = [message for action in self.of(e.SendUp) for message in action.packet.messages]
        self.up = [message for message in self.up if not isinstance(message, m.PrefetchTarget)]
        self.down = {action.packet.node: action.packet.messages for action in self.of(e.SendDown)}
        self.told = [reply for action in self.of(e.SendReplies) for reply in action.replies]
        self.started = [span for action in self.of(e.StartBatch) for span in spans(action.blocks)]
        self.blocks = {
            name: blocks
            for name, messages in self.down.items()
            if (blocks := [message.block for message in messages if isinstance(message, m.Assign)])
        }
        self.assigned = {name: spans(blocks) for name, blocks in self.blocks.items()}

    def of(self, kind):
        return [action for action in self.actions if isinstance(action, kind)]


class Rig:
    def __init__(self, machine, name):
        self.machine, self.name = machine, name
        self.now = 0.0
        self.journal = []
        self.sequences = Counter()  # of the packets that each neighbour has sent
        self.links = {}  # each child's incarnation and session
        self.audits = {}
        self.session = 1

    def turn(self, *events):
        turn = Turn([action for event in (*events, e.TurnEnded()) for action in self.machine.handle(event, self.now)])
        self.machine.check()
        self.journal += turn.writes
        for name, messages in turn.down.items():
            self.audits.update((name, message) for message in messages if isinstance(message, m.Audit))
        return turn

    def parent(self, *messages):
        return self.turn(self.from_parent(*messages))

    def from_parent(self, *messages):
        self.sequences[None] += bool(messages)
        return e.ParentSent(m.Packet(self.name, 1, self.session, self.sequences[None], list(messages)))

    def child(self, name, *messages):
        return self.turn(self.from_child(name, *messages))

    def from_child(self, name, *messages):
        self.sequences[name] += bool(messages)
        return e.ChildSent(m.Packet(name, *self.links[name], self.sequences[name], list(messages)))

    def hello(self, name, incarnation=1, session=1):
        self.links[name], self.sequences[name] = (incarnation, session), 0
        return self.child(name, m.Hello())

    def holding(self, name, *blocks):
        """The answer to the child's last audit."""
        plan = next(plan for plan in self.plan.children if plan.name == name)
        return m.AuditReply(self.audits[name].number, list(blocks), [self.describe(each) for each in plan.walk()])

    def describe(self, spec):
        return node_of(spec)

    def join(self, name, incarnation=1):
        self.hello(name, incarnation)
        return self.child(name, self.holding(name))

    def wait(self, seconds, silent=()):
        """Let time pass, with a heartbeat each second from every child but the silent ones."""
        actions = []
        for _ in range(seconds):
            self.now += 1
            actions += self.turn(*(self.from_child(name) for name in self.links if name not in silent)).actions
        return Turn(actions)


def node_of(plan):
    if plan.hardware:
        return Node(plan.name, "launcher", state="up", capacity=plan.hardware.capacity)
    return Node(plan.name, "manager", state="up")


def tree(capacities, depth=1, name=ROOT):
    """A number stands for a node with that many cores."""
    capacities = [Capacity(each) if isinstance(each, int) else each for each in capacities]
    return plan_tree([TreeSpec(f"n{n}", Hardware(each)) for n, each in enumerate(capacities, 1)], depth, name)


class RootRig(Rig):
    def __init__(self, *capacities, depth=1, resources=(), journal=None, routings=(), orders=(), **settings):
        """With a journal, the root resumes, and no child has joined it yet."""
        self.plan, history = tree(capacities, depth), ReplayedState()
        for record in journal or ():
            history.add(record)
        settings = TreeConfig(self.plan, depth, resources, lost_after=10.0, joinable=ANY_VOLUNTEER, **settings)
        node = Node(ROOT, "root", state="up")
        policies = PolicyRunner(node, routings, orders) if routings or orders else None
        super().__init__(Root(node, 2 if journal else 1, settings, history, 0.0, policies), ROOT)
        self.first_turn = self.client(r.DefineContext(CONTEXT))
        for child in () if journal else self.plan.children:
            self.join(child.name)

    def client(self, *requests, number=0):
        return self.turn(e.ClientSent(number, list(requests)))

    def submit(self, *submitted, max_failures=0):
        return self.client(r.Submit(list(submitted), max_failures))


class ManagerRig(Rig):
    def __init__(self, *capacities, attached=True):
        self.plan = tree(capacities, name="m1")
        settings = TreeConfig(self.plan, 2, lost_after=10.0)
        super().__init__(Manager(node_of(self.plan), 1, self.plan, settings, 0.0), "m1")
        self.turn()
        if attached:
            self.parent(m.Audit(1, [], [CONTEXT], False))
            for child in self.plan.children:
                self.join(child.name)


class LauncherRig(Rig):
    def __init__(self, capacity, ends=None):
        plan = tree([capacity]).children[0]
        node = replace(node_of(plan), ends=ends)
        super().__init__(Launcher(node, 1, TreeConfig(plan, 1, lost_after=10.0, grace=20.0), 0.0), "n1")
        self.slots = {}  # by the first task of each
        self.turn()
        self.parent(m.Audit(1, [], [CONTEXT], False))

    def turn(self, *events):
        turn = super().turn(*events)
        self.slots.update((order.blocks[0].first, order.slot) for order in turn.of(e.StartBatch))
        return turn

    def assign(self, *blocks):
        return self.parent(*map(m.Assign, blocks))

    def ran(self, id, count=1, failure=None, then="over", seconds=1.0):
        """`count` tasks of the slot that began with `id` have ended, all together in `seconds`."""
        values = [b"value"] * (count - bool(failure))
        return self.turn(
            e.BatchProgressed(self.slots[id], self.now - seconds, [self.now] * count, values, failure, then)
        )

    def turn_out_slow(self, id):
        return self.ran(id, 0, then="running", seconds=0.0)
