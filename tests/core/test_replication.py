"""Replicated tasks and groups in a whole root, manager or launcher, with the test in the place of its neighbours."""

import pytest
from core.rigs import LauncherRig, ManagerRig, RootRig, block, node_of, tasks
from msgspec.structs import replace

from covey.core import events as e
from covey.core.manager.copy_nodes import NodeChooser
from covey.core.replication.group_calls import LAG
from covey.core.task_queue import DEPTH
from covey.model import client_messages as r
from covey.model import limits
from covey.model import tree_messages as m
from covey.model.dataspace_calls import DataspaceCall
from covey.model.journal_records import CopyPlaced, Ended, NodeUptime, Requeued
from covey.model.nodes import Capacity
from covey.model.task_spec import COPIES, GPU, CopyOf, Failure, Needs, Replication
from covey.policies import Longest, Static


class Rig(RootRig):
    """A root that remembers its copies. `hosts` gives each node's host and speed."""

    def __init__(self, *capacities, hosts=(), **settings):
        self.copies, self.cancelled, self.positions = {}, [], {}  # `copies` has each node's newest
        self.hosts = {f"n{number}": host for number, host in enumerate(hosts, 1)}
        super().__init__(*(capacities or [1] * len(hosts)), **settings)

    def describe(self, spec):
        host, speed = self.hosts.get(spec.name, ("", 0))
        return replace(node_of(spec), host=host, speed=speed)

    def turn(self, *events):
        turn = super().turn(*events)
        for message in (message for messages in turn.down.values() for message in messages):
            match message:
                case m.Assign(block) if block.template.copy_of:
                    self.copies[block.template.needs.only[0]] = block
                case m.Cancel(spans, mode):
                    named = [node for node, block in self.copies.items() if (block.first, block.end) in spans]
                    self.cancelled += [(node, mode) for node in named]
                case m.DataspaceReply():
                    self.positions[message.id] = message.after
        return turn

    def replicate(self, count=1, needs=None, estimate=None, tags=(), **options):
        return placed(
            self.submit(tasks(count, needs, replication=Replication(**options), estimate=estimate, tags=tags))
        )

    def from_node(self, node, *messages):
        child = next(child for child in self.plan.children if any(each.name == node for each in child.walk()))
        return self.child(child.name, *messages)

    def set_state(self, node, state):
        spec = next(spec for spec in self.plan.walk() if spec.name == node)
        return self.from_node(node, m.NodesChanged([replace(self.describe(spec), state=state)]))

    def start(self, node):
        return self.from_node(node, m.Started(self.copies[node].first, self.copies[node].end, 0))

    def finish(self, node, value=b"result"):
        return self.from_node(node, m.Done(self.copies[node].first, self.copies[node].end, 0, [value]))

    def fail(self, node, cause):
        return self.from_node(node, m.Failed(self.copies[node].first, self.copies[node].end, 0, Failure(cause)))

    def call(self, node, *call):
        id = self.copies[node].first
        if id not in self.positions:
            self.from_node(node, m.DataspaceRequest(id, 0, node, DataspaceCall("begin"), None))
        self.from_node(node, m.DataspaceRequest(id, 0, node, DataspaceCall(*call), self.positions[id]))

    @property
    def coordinator(self):
        return self.machine._scheduler._coordinator

    @property
    def log(self):
        return self.coordinator._tasks[1].dataspace.log_of(0)


def placed(turn):
    """Return the task and the node of each new copy."""
    return [(record.id, record.node) for record in turn.writes if isinstance(record, CopyPlaced)]


def nodes(copies):
    return [node for _, node in copies]


def ended(turn):
    return [record for record in turn.writes if isinstance(record, Ended)]


# Which nodes.


def test_the_fastest_hosts_are_chosen_and_copies_keep_to_different_ones():
    assert nodes(Rig(hosts=[("a", 1), ("b", 3), ("b", 3), ("c", 2)]).replicate(replicas=2)) == ["n2", "n4"]


def test_a_host_below_the_threshold_gets_a_copy_only_if_a_process_would_have_none():
    hosts = [("a", 1), ("b", 0.9), ("c", 0.5)]
    assert nodes(Rig(hosts=hosts).replicate(size=1, replicas=3, threshold=0.8)) == ["n1", "n2"]
    assert nodes(Rig(hosts=hosts).replicate(size=3, threshold=0.8)) == ["n1", "n2", "n3"]


def test_a_fast_host_that_kept_going_away_before_any_task_was_replicated_ranks_below_a_steady_one():
    rig = Rig(hosts=[("fast", 1.5), ("steady", 1)])
    for _ in range(4):
        rig.set_state("n1", "lost")
        rig.wait(100)
        rig.set_state("n1", "up")
    assert [record.losses for record in rig.journal if isinstance(record, NodeUptime)][-1] == 4
    assert nodes(rig.replicate(size=1)) == ["n2"]


def test_copies_go_to_the_nodes_that_other_tasks_leave_idle():
    rig = Rig(1, 1, 1, 1)
    assert set(rig.submit(tasks(2)).assigned) == {"n1", "n2"}
    assert nodes(rig.replicate(replicas=2, quorum=2)) == ["n3", "n4"]


def test_a_routing_policy_chooses_the_child():
    rig = Rig(1, 1, 1, 1, routings=[Static({"first": 1, "second": 1})])
    assert nodes(rig.replicate(replicas=2, tags=("second",))) == ["n3", "n4"]


def test_a_group_gets_all_its_processes_even_where_a_routing_policy_gives_it_too_few_nodes():
    rig = Rig(1, 1, 1, 1, routings=[Static({"first": 1, "second": 1})])
    assert nodes(rig.replicate(size=3, tags=("second",))) == ["n3", "n4", "n1"]


def test_a_copy_that_ran_out_of_memory_is_followed_by_one_with_more():
    rig = Rig(Capacity(1, memory=100))
    rig.submit(tasks(needs=Needs(memory=30), replication=Replication(), retries=2))
    rig.fail("n1", "memory")
    assert rig.copies["n1"].template.needs.memory == 60
    rig.fail("n1", "memory")
    assert rig.copies["n1"].template.needs.memory == 100


# Taking copies back.


def test_a_copy_that_waits_on_a_busy_node_moves_when_another_becomes_idle():
    rig = Rig(1, 1, 1)
    rig.submit(tasks(3))
    assert nodes(rig.replicate(replicas=2, quorum=2)) == ["n1", "n2"]
    rig.child("n3", m.Done(3, 4, 0))
    assert rig.cancelled == [("n1", "withdraw")]
    assert placed(rig.fail("n1", "cancelled")) == [(4, "n3")]


@pytest.mark.parametrize("needs", [Needs(gpus=GPU), Needs(memory=100)])
def test_a_copy_stays_on_a_node_whose_other_copies_wait_for_what_it_does_not_need(needs):
    """Its task would choose that node again, and the two would go on for ever."""
    rig = Rig(Capacity(4, gpus=1, memory=100), Capacity(4, memory=10), hosts=[("fast", 2), ("slow", 1)])
    assert nodes(rig.replicate(2, needs)) == ["n1", "n1"]
    assert nodes(rig.replicate()) == ["n1"]
    assert not placed(rig.wait(3)) and not rig.cancelled


def test_a_copy_is_not_moved_to_the_node_of_its_siblings_vote():
    rig = Rig(1, 1)
    rig.submit(tasks())
    rig.replicate(replicas=2, quorum=2)
    rig.finish("n2")
    assert not placed(rig.wait(30)) and not rig.cancelled


def test_a_copy_that_starts_before_it_is_withdrawn_stays():
    rig = Rig(1, 1)
    rig.submit(tasks(2))
    rig.replicate()
    rig.child("n2", m.Done(2, 3, 0))
    assert rig.cancelled == [("n1", "withdraw")]
    assert not placed(rig.start("n1"))
    assert ended(rig.finish("n1")) == [Ended(3, 4, 0)]


def test_a_process_that_is_withdrawn_goes_to_the_idle_node_and_not_to_a_spare_that_waits_on_a_busy_one():
    rig = Rig(1, 1, 1)
    rig.submit(tasks(3))
    assert nodes(rig.replicate(size=1, spares=1)) == ["n1", "n2"]
    rig.child("n3", m.Done(3, 4, 0))
    assert rig.cancelled == [("n1", "withdraw")]
    assert placed(rig.fail("n1", "cancelled")) == [(4, "n3")]


def test_below_managers_a_copy_and_later_tasks_wait_for_the_loads_which_are_reported_only_while_there_are_copies():
    rig = Rig(1, 1, 1, 1, depth=2)
    assert set(rig.submit(tasks(2)).assigned) == {"m1", "m2"}
    turn = rig.submit(tasks(replication=Replication()), tasks())
    assert turn.down == {"m1": [m.ReportLoads(True)], "m2": [m.ReportLoads(True)]}
    rig.child("m1", m.NodeLoads({"n1": (1, 0, 0), "n2": (0, 0, 0)}))
    turn = rig.child("m2", m.NodeLoads({"n3": (1, 0, 0), "n4": (0, 0, 0)}))
    assert (placed(turn), turn.assigned["m2"]) == ([(3, "n2")], [(4, 5)])
    rig.finish("n2")
    assert rig.wait(1).down == {"m1": [m.ReportLoads(False)], "m2": [m.ReportLoads(False)]}


# Which task goes first.


def test_plain_and_replicated_tasks_keep_one_order():
    rig = Rig(1, 1, orders=[Longest()])
    rig.submit(tasks(2, estimate=5000))
    for estimate, copies in [
        (1, Replication()),
        (10, None),
        (100, Replication(size=1)),
        (1000, None),
        (500, Replication()),
    ]:
        assert not rig.submit(tasks(estimate=estimate, replication=copies)).assigned
    order = []
    running = (1, 2)
    for _ in range(5):
        (block,) = rig.child("n1", m.Done(*running, 0, [b""] if order and order[-1][1] else None)).blocks["n1"]
        order.append((block.template.estimate, bool(block.template.copy_of)))
        running = block.first, block.end
    assert order == [(1000, False), (500, True), (100, True), (10, False), (1, True)]


def test_a_copy_does_not_wait_at_the_root_for_the_copies_that_it_outranks():
    rig = Rig(1)
    assert len(rig.replicate(10)) == 2
    assert placed(rig.submit(tasks(replication=Replication(), priority=1))) == [(11, "n1")]


def test_a_group_that_lacks_room_starts_no_process_and_keeps_later_groups_off_it_but_no_other_task():
    rig = Rig(1, 1, 1)
    assert len(rig.replicate(size=1)) == 1
    assert not rig.replicate(size=3) and not rig.replicate(size=1)
    assert rig.submit(tasks()).assigned and rig.replicate()
    assert [id for id, _ in placed(rig.finish("n1", b""))] == [2, 2, 2]


def test_an_array_of_replicated_tasks_is_opened_only_as_fast_as_it_runs():
    rig = Rig(1, 1)
    assert [id for id, _ in rig.replicate(10**9, replicas=2, quorum=2)] == [1, 1, 2, 2]
    assert placed(rig.finish("n1")) == [(3, "n1")]
    assert placed(rig.finish("n2")) == [(3, "n2")]


def test_withdrawing_a_task_that_has_started_leaves_it_waiting_for_its_other_copies():
    rig = Rig(1, 1)
    rig.set_state("n2", "quiet")
    rig.replicate(replicas=2)
    rig.start("n1")
    assert not ended(rig.client(m.Cancel([(1, 2)], "withdraw")))
    assert placed(rig.set_state("n2", "up")) == [(1, "n2")]


def test_a_resumed_root_keeps_the_copies_that_are_still_there_and_replaces_the_others():
    old = Rig(1, 1)
    old.replicate(replicas=2, quorum=2)
    rig = Rig(1, 1, journal=old.journal)
    rig.hello("n1")
    assert not placed(rig.child("n1", rig.holding("n1", old.copies["n1"])))
    assert placed(rig.join("n2")) == [(1, "n2")]
    rig.copies["n1"] = old.copies["n1"]
    rig.finish("n1")
    assert ended(rig.finish("n2")) == [Ended(1, 2, 0)]


# Quick tasks.


def succeed(rig, node, *blocks):
    """Report copies as done, each with the id of its task as the result."""
    results = [[b"%d" % each.template.copy_of.task_of(id) for id in range(each.first, each.end)] for each in blocks]
    return rig.from_node(node, *[m.Done(b.first, b.end, 0, values) for b, values in zip(blocks, results, strict=True)])


def warmed_up(*capacities):
    """Return a root whose nodes have each just ended 100 copies, and are idle."""
    rig = Rig(*capacities)
    replication = Replication(len(capacities), quorum=len(capacities))
    held = [*rig.submit(tasks(100, replication=replication)).blocks.items()]
    for node, blocks in held:
        held += succeed(rig, node, *blocks).blocks.items()
    return rig


def test_quick_tasks_get_their_copies_and_end_as_blocks_each_with_its_own_result():
    rig = warmed_up(1, 1)
    [n1], [n2] = rig.submit(tasks(50, collect=True, replication=Replication(2, quorum=2))).blocks.values()
    assert n1.count == n2.count == 50 and not ended(succeed(rig, "n1", n1))
    assert succeed(rig, "n2", n2).told == [r.Results(101, 151, [b"%d" % id for id in range(101, 151)])]


def test_a_node_prefetches_as_many_copies_as_it_has_ended_lately():
    assert len(warmed_up(1).replicate(1000)) == 1 + 100
    rig = warmed_up(1)
    rig.wait(2)
    assert len(rig.replicate(1000)) == 2


def test_copies_behind_a_slow_one_move_together_to_an_idle_node():
    rig = warmed_up(1, 1)
    blocks = rig.submit(tasks(80, replication=Replication())).blocks
    waiting = sum(each.count for each in blocks["n1"])
    [withdrawal] = succeed(rig, "n2", *blocks["n2"]).down["n1"]
    assert withdrawal.mode == "withdraw" and sum(end - first for first, end in withdrawal.spans) == (waiting + 1) // 2
    turn = rig.from_node("n1", *[m.Failed(*span, 0, Failure("cancelled")) for span in withdrawal.spans])
    assert nodes(placed(turn)).count("n2") > 10


def test_a_wrong_result_in_a_block_is_outvoted_and_delays_no_other_task():
    rig = warmed_up(1, 1, 1)
    blocks = rig.submit(tasks(20, collect=True, replication=Replication(3, quorum=2))).blocks
    [n1], [n2], [n3] = blocks.values()
    first = n1.template.copy_of.id
    succeed(rig, "n1", n1)
    values = [b"%d" % id for id in range(first, first + 20)]
    turn = rig.from_node("n2", m.Done(n2.first, n2.end, 0, [*values[:7], b"wrong", *values[8:]]))
    assert ended(turn) == [Ended(first, first + 7, 0), Ended(first + 8, first + 20, 0)]
    assert turn.down["n3"] == [m.Cancel([(n3.first, n3.first + 7), (n3.first + 8, n3.end)], "discard")]
    assert succeed(rig, "n3", n3).told == [r.Results(first + 7, first + 8, [values[7]])]


def test_a_copy_that_follows_one_which_was_lost_while_it_ran_shares_no_batch():
    rig = Rig(1)
    rig.replicate()
    assert not rig.copies["n1"].template.copy_of.alone
    rig.start("n1")
    rig.fail("n1", "lost")
    assert rig.copies["n1"].template.copy_of.alone


# Groups.


def test_one_copy_of_a_process_is_heard_and_not_one_on_a_silent_node():
    rig = Rig(hosts=[("a", 2), ("b", 1)])
    rig.replicate(size=1, replicas=2)
    rig.start("n1")
    assert [rig.coordinator.task_behind(rig.copies[node].first) for node in ("n1", "n2")] == [1, None]
    rig.set_state("n1", "quiet")
    assert [rig.coordinator.task_behind(rig.copies[node].first) for node in ("n1", "n2")] == [None, 1]


@pytest.mark.parametrize(("size", "spares", "waits"), [(1, 0, False), (1, 1, True), (2, 0, True)])
def test_launchers_are_told_which_copies_cannot_end_before_others_have_started(size, spares, waits):
    rig = Rig(1, 1)
    rig.replicate(size=size, spares=spares)
    assert {copy.template.needs.waits_for_peers for copy in rig.copies.values()} == {waits}


def test_the_log_is_trimmed_behind_the_checkpoint_and_the_slowest_copy():
    rig = Rig(1, 1)
    rig.replicate(size=1, replicas=2)
    rig.call("n2", "put", "x")
    for _ in range(100):
        rig.call("n1", "put", "x")
    rig.call("n1", "checkpoint", "", b"state")
    assert len(rig.log.entries) == 100
    for _ in range(99):
        rig.call("n2", "put", "x")
    assert len(rig.log.entries) <= 1 and not rig.cancelled


def test_a_copy_that_stays_behind_a_checkpoint_is_replaced_elsewhere_and_starts_from_it():
    rig = Rig(hosts=[("a", 1), ("b", 1), ("c", 0.5)])
    rig.replicate(size=1, replicas=2)
    rig.call("n1", "checkpoint", "", b"first")
    rig.call("n2", "put", "x")
    for call in [("put", "x"), ("put", "y"), ("checkpoint", "", b"second")]:
        rig.call("n1", *call)
    rig.wait(int(LAG) - 1)
    assert not rig.cancelled
    rig.wait(1)
    rig.call("n3", "put", "z")
    assert rig.cancelled == [("n2", "kill")] and rig.positions[rig.copies["n3"].first].number == 3


def test_a_copy_that_holds_too_much_of_the_log_is_replaced_at_once(monkeypatch):
    monkeypatch.setattr(limits, "LOG_BYTES", 5000)
    rig = Rig(1, 1)
    rig.replicate(size=1, replicas=2)
    rig.call("n2", "put", "x")
    for _ in range(100):
        rig.call("n1", "put", "x")
        rig.call("n1", "checkpoint", "", b"state")
        assert rig.log.size < 5500


def test_copies_that_lose_their_nodes_while_catching_up_never_fail_the_group():
    rig = Rig(1)
    rig.replicate(size=1)
    rig.call("n1", "put", "x")
    rig.call("n1", "put", "y")
    for _ in range(30):
        assert placed(rig.fail("n1", "lost")) == [(1, "n1")]
        rig.call("n1", "put", "x")


@pytest.mark.parametrize("has_begun", [True, False])
def test_a_group_with_no_node_left_stops_the_run_and_does_not_fail(has_begun):
    rig = Rig(1)
    if has_begun:
        rig.replicate(size=1)
    lost = m.NodesChanged([replace(node_of(rig.plan.children[0]), state="lost")])
    submitted = [] if has_begun else [r.Submit([tasks(replication=Replication(size=1))], 0)]
    turn = rig.turn(rig.from_child("n1", lost), e.ClientSent(0, submitted))
    assert turn.of(e.Exit) == [e.Exit("every node that could run task 1 has been lost")] and not ended(turn)
    resumed = Rig(1, journal=rig.journal)
    assert placed(resumed.join("n1")) == [(1, "n1")]


# Large trees.


@pytest.mark.parametrize("is_copy", [True, False])
def test_copies_that_wait_in_a_manager_for_many_busy_nodes_do_not_hide_the_work_for_an_idle_one(is_copy):
    busy = [f"n{number}" for number in range(1, DEPTH + 2)]
    idle = f"n{DEPTH + 2}"
    rig = ManagerRig(*[1] * (DEPTH + 2))
    three_each = [block(3 * number + 1, 3, Needs(only=(node,))) for number, node in enumerate(busy)]
    rig.parent(*map(m.Assign, three_each))
    later = block(1000, needs=Needs(only=(idle,)) if is_copy else Needs())
    assert rig.parent(m.Assign(later)).assigned[idle] == [(1000, 1001)]


def test_replicated_tasks_with_many_different_tags_do_not_hide_later_tasks():
    rig = Rig(Capacity(2, gpus=1))
    rig.submit(
        *[tasks(needs=Needs(gpus=GPU), replication=Replication(), tags=(f"sample {n}",)) for n in range(2 * DEPTH)]
    )
    assert rig.submit(tasks()).assigned


def watch_nodes_looked_at(monkeypatch):
    looked_at = []
    eligible = NodeChooser._eligible

    def spy(chooser, request, names, now):
        looked_at.extend(names)
        return eligible(chooser, request, names, now)

    monkeypatch.setattr(NodeChooser, "_eligible", spy)
    return looked_at


def test_a_turn_looks_at_each_node_a_few_times_while_tasks_of_many_shapes_wait_for_cores(monkeypatch):
    rig = Rig(*[Capacity(1, memory=1000)] * 20)
    rig.submit(*[tasks(needs=Needs(memory=memory), replication=Replication()) for memory in range(1, 200)])
    looked_at = watch_nodes_looked_at(monkeypatch)
    assert nodes(placed(rig.finish("n1"))) == ["n1"]
    assert len(looked_at) <= 5 * 20


def test_a_turn_looks_at_each_node_a_few_times_while_copies_wait_for_gpus_beside_idle_cores(monkeypatch):
    rig = Rig(*[Capacity(8, gpus=2)] * 20)
    rig.replicate(1000, Needs(gpus=GPU))
    looked_at = watch_nodes_looked_at(monkeypatch)
    assert nodes(placed(rig.finish("n1"))) == ["n1"]
    assert len(looked_at) <= 5 * 20


def test_the_work_of_placing_copies_on_many_idle_nodes_grows_only_with_their_number(monkeypatch):
    rig = Rig(*[1] * 80)
    looked_at = []
    as_candidate = NodeChooser._as_candidate
    monkeypatch.setattr(NodeChooser, "_as_candidate", lambda *args: looked_at.append(0) or as_candidate(*args))
    assert len(rig.replicate(1000, replicas=2)) == 160
    assert len(looked_at) <= 5 * 160


# The processes of groups in a launcher.


def process(number, group, **fields):
    return block(COPIES + number, needs=Needs(waits_for_peers=True), copy_of=CopyOf(group), **fields)


def started_processes(turn):
    return [first - COPIES for first, _ in turn.started if first >= COPIES]


def whole_node_request(id):
    return m.GangRequests([m.GangRequest(id, 0, "n1", "root", Needs(nodes=1))])


def grants(turn):
    return [grant.id for message in turn.up if isinstance(message, m.GangGrants) for grant in message.grants]


def test_a_stream_of_newer_groups_does_not_keep_passing_a_wide_task():
    rig = LauncherRig(2)
    rig.assign(process(1, group=1))
    assert not rig.assign(block(2, needs=Needs(2)), process(2, group=3)).started
    assert rig.ran(COPIES + 1).started == [(2, 3)]


def test_an_older_group_passes_a_wide_task_even_from_behind_a_newer_one():
    rig = LauncherRig(3)
    rig.assign(process(1, group=2))
    turn = rig.assign(block(4, needs=Needs(3), priority=2), process(2, group=3, priority=1), process(3, group=1))
    assert started_processes(turn) == [3]


def test_a_gang_does_not_take_a_node_for_which_a_groups_process_was_already_waiting():
    rig = LauncherRig(1)
    rig.assign(block(1))
    rig.assign(process(1, group=2))
    rig.parent(whole_node_request(3))
    rig.assign(process(2, group=4))
    turn = rig.ran(1)
    assert (started_processes(turn), grants(turn)) == ([1], [])
    turn = rig.ran(COPIES + 1)
    assert (started_processes(turn), grants(turn)) == ([], [3])


def test_a_groups_process_does_not_pass_a_gang_on_the_strength_of_its_estimate():
    rig = LauncherRig(2)
    rig.assign(block(1, estimate=100))
    rig.parent(whole_node_request(2))
    assert not rig.assign(process(1, group=3, estimate=1)).started
    assert rig.assign(block(4, estimate=1)).started == [(4, 5)]


def test_a_gangs_request_does_not_overtake_a_groups_process_that_waits_in_a_manager():
    rig = ManagerRig(1, 1)
    rig.parent(m.Assign(block(1, 2, Needs(only=("n1",), waits_for_peers=True), copy_of=CopyOf(9))))
    waiting = block(3, needs=Needs(only=("n1",), waits_for_peers=True), copy_of=CopyOf(9))
    assert not rig.parent(m.Assign(waiting)).assigned
    assert [type(message) for message in rig.parent(whole_node_request(10)).down["n1"]] == [m.Assign, m.GangRequests]


def test_a_gang_gives_way_when_it_and_a_group_each_keep_a_node_that_the_other_waits_for():
    launcher = LauncherRig(1)
    launcher.parent(whole_node_request(1))
    [news] = [message for message in launcher.assign(process(1, group=2)).up if isinstance(message, m.GangGrants)]
    assert [grant.delays_a_group for grant in news.grants] == [True]

    root = RootRig(1, 1)
    root.submit(tasks(needs=Needs(nodes=2)))
    root.child("n1", news)
    assert not root.wait(4).writes
    turn = root.wait(1)
    assert turn.writes == [Requeued(1, 2, epoch=1, attempt=1, needs=Needs(nodes=2))]
    [renewed] = turn.down["n1"]
    assert [(request.id, request.epoch) for request in renewed.requests] == [(1, 1)]
    assert started_processes(launcher.parent(renewed)) == [1]
