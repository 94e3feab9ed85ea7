"""The root's account of copies, with the test in the place of the tree."""

from msgspec.structs import replace

from covey.core.replication.coordinator import LAG, ReplicaCoordinator
from covey.core.replication.node_scores import NodeScores
from covey.model import limits
from covey.model.dataspace_calls import DataspaceCall
from covey.model.nodes import Capacity, Node
from covey.model.task_spec import Block, Failure, Function, Replication, Template
from covey.model.tree_messages import KILL, DataspaceRequest


class Rig:
    def __init__(self, speeds):
        nodes = [Node(n, "launcher", n[0], state="up", capacity=Capacity(1), speed=s) for n, s in speeds.items()]
        self.nodes = {node.name: node for node in nodes}
        self.copies, self.killed, self.positions = {}, [], {}
        self.replicas = ReplicaCoordinator(self, self, NodeScores(self.nodes, {}, repr, 0), 1, repr, repr)

    def submit(self, **copies):
        self.replicas.admit(Block(Template(Function(b"", "f"), copies=Replication(**copies)), 1, 1))
        self.advance(self.replicas.now)
        return list(self.copies)

    def advance(self, now):
        self.replicas.now = now
        self.replicas.advance(True)

    def set_state(self, name, state, now):
        self.nodes[name], self.replicas.now = replace(self.nodes[name], state=state), now
        self.replicas.nodes_changed([self.nodes[name]])
        self.advance(now)

    def call(self, node, *call):
        id = self.copies[node]
        if id not in self.positions:
            self.replicas.asked(DataspaceRequest(id, 0, node, DataspaceCall("begin"), None))
        self.replicas.asked(DataspaceRequest(id, 0, node, DataspaceCall(*call), self.positions[id]))
        self.replicas.advance(True)

    @property
    def log(self):
        return self.replicas.parties[1].exchange.space.logs[0]

    def enqueue(self, block):
        self.copies[block.template.needs.only[0]] = block.first

    def mark(self, spans, mark):
        self.killed += [node for node, id in self.copies.items() if (id, id + 1) in spans and mark == KILL]

    def answer(self, message):
        self.positions[message.id] = message.after

    def started(self, block, first, end):
        pass

    def expects_nodes(self):
        return False


def test_the_fastest_hosts_are_chosen_and_copies_keep_to_different_ones():
    assert Rig({"a1": 1, "b1": 3, "b2": 3, "c1": 2}).submit(replicas=2) == ["b1", "c1"]


def test_a_host_below_the_threshold_gets_a_copy_only_if_a_process_would_have_none():
    assert Rig({"a": 1, "b": 0.9, "c": 0.5}).submit(size=1, replicas=3, threshold=0.8) == ["a", "b"]
    assert Rig({"a": 1, "b": 0.9, "c": 0.5}).submit(size=3, threshold=0.8) == ["a", "b", "c"]


def test_a_fast_host_that_keeps_going_away_ranks_below_a_steady_one():
    rig = Rig({"fast": 1.5, "steady": 1})
    for hour in range(0, 8, 2):
        rig.set_state("fast", "lost", 3600 * (hour + 1))
        rig.set_state("fast", "up", 3600 * (hour + 2))
    assert rig.submit(size=1) == ["steady"]


def test_one_copy_of_a_process_is_heard_and_not_one_on_a_silent_node():
    rig = Rig({"a": 2, "b": 1})
    rig.submit(size=1, replicas=2)
    assert [rig.replicas.original(rig.copies[node]) for node in "ab"] == [1, None]
    rig.set_state("a", "quiet", 5)
    assert [rig.replicas.original(rig.copies[node]) for node in "ab"] == [None, 1]


def test_the_log_is_trimmed_behind_the_checkpoint_and_the_slowest_copy():
    rig = Rig({"a": 1, "b": 1})
    rig.submit(size=1, replicas=2)
    rig.call("b", "put", "x")
    for _ in range(100):
        rig.call("a", "put", "x")
    rig.call("a", "checkpoint", "", b"state")
    assert len(rig.log.entries) == 100
    for _ in range(99):
        rig.call("b", "put", "x")
    assert len(rig.log.entries) <= 1 and not rig.killed


def test_a_copy_that_stays_behind_a_checkpoint_is_replaced_elsewhere_and_starts_from_it():
    rig = Rig({"a": 1, "b": 1, "c": 0.5})
    rig.submit(size=1, replicas=2)
    rig.call("a", "checkpoint", "", b"first")
    rig.call("b", "put", "x")
    for node, *call in [("a", "put", "x"), ("a", "put", "y"), ("a", "checkpoint", "", b"second")]:
        rig.call(node, *call)
    rig.advance(LAG - 1)
    assert not rig.killed
    rig.advance(LAG)
    rig.call("c", "put", "z")
    assert rig.killed == ["b"] and rig.positions[rig.copies["c"]].number == 3


def test_a_copy_that_holds_too_much_of_the_log_is_replaced_at_once(monkeypatch):
    monkeypatch.setattr(limits, "LOG_BYTES", 5000)
    rig = Rig({"a": 1, "b": 1})
    rig.submit(size=1, replicas=2)
    rig.call("b", "put", "x")
    for _ in range(100):
        rig.call("a", "put", "x")
        rig.call("a", "checkpoint", "", b"state")
        assert rig.log.weight < 5500


def test_copies_that_lose_their_nodes_while_catching_up_never_fail_the_group():
    rig = Rig({"a": 1})
    rig.submit(size=1)
    rig.call("a", "put", "x")
    rig.call("a", "put", "y")
    for _ in range(30):
        rig.replicas.ended(rig.copies["a"], None, Failure("lost"))
        rig.advance(0)
        rig.call("a", "put", "x")
    assert list(rig.replicas.parties) == [1]


def test_a_group_with_no_node_left_is_stranded_and_not_failed():
    rig = Rig({"a": 1})
    rig.submit(size=1)
    rig.set_state("a", "lost", 1)
    assert rig.replicas.stranded == 1
    rig.set_state("a", "up", 2)
    assert not rig.replicas.stranded and len(rig.replicas.copies) == 1
