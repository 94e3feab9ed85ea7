"""Tasks that have several nodes, or whole ones: their reservations, their start, and the loss of a member."""

from core.rigs import LauncherRig, ManagerRig, RootRig, block, failed, tasks

from covey.core import events as e
from covey.model import tree_messages as m
from covey.model.journal_records import Requeued
from covey.model.nodes import Capacity
from covey.model.task_spec import Block, GangMember, GangPlacement, Needs

PAIR = Needs(nodes=2)


def requested(turn):
    """Return, for each child that is sent a list of requests, the ids of their gangs."""
    sent = ((name, message) for name, messages in turn.down.items() for message in messages)
    return {
        name: [each.id for each in message.requests] for name, message in sent if isinstance(message, m.GangRequests)
    }


def grants(node, *ids, epoch=0):
    return m.GangGrants([m.GangGrant(id, epoch, GangMember(node, "", 0, 2)) for id in ids])


def started_pair():
    rig = RootRig(2, 2, 2)
    assert requested(rig.submit(tasks(1, PAIR))) == {"n1": [1], "n2": [1]}
    assert not rig.child("n2", grants("n2", 1)).down
    (sent,) = rig.child("n1", grants("n1", 1)).blocks["n1"]
    assert [member.node for member in sent.gang.members] == ["n1", "n2"]
    return rig


def test_a_task_starts_once_all_its_nodes_reserve_their_part_and_frees_them_at_its_end():
    assert requested(started_pair().child("n1", m.Done(1, 2, 0))) == {"n1": [], "n2": []}


def test_a_lost_member_takes_the_reservations_away_and_the_task_goes_elsewhere_at_no_cost():
    rig = started_pair()
    assert requested(rig.turn(e.ChildExited("n2"))) == {"n1": []}
    turn = rig.child("n1", failed(1, "n1", "cancelled"))
    assert turn.writes == [Requeued(1, 2, 1, 1, PAIR)] and requested(turn) == {"n1": [1], "n3": [1]}


def test_ranks_that_fail_while_a_member_is_silent_are_not_charged():
    rig = started_pair()
    rig.wait(5, silent=["n2"])
    assert rig.child("n1", failed(1, "n1")).writes == [Requeued(1, 2, 1, 1, PAIR)]


def test_the_lowest_manager_that_can_fit_a_task_is_given_it():
    rig = RootRig(2, 2, 2, 2, depth=2)
    assert rig.submit(tasks(1, Needs(ranks=4))).assigned == {"m1": [(1, 2)]}
    turn = rig.submit(tasks(1, Needs(ranks=8)))
    assert (turn.assigned, requested(turn)) == ({}, {"m1": [2, 2], "m2": [2, 2]})


def test_only_what_cannot_delay_a_wide_task_passes_it():
    rig = RootRig(2, 2, 2)
    one = Needs(nodes=1)
    turn = rig.submit(tasks(1, PAIR, estimate=60), tasks(1, Needs(nodes=3)), tasks(1, one, estimate=90))
    assert requested(turn) == {"n1": [1], "n2": [1]}
    assert requested(rig.submit(tasks(1, Needs(nodes=1, ranks=1), estimate=30))) == {"n3": [4]}


def test_a_restarted_manager_finds_its_gang_again_and_disturbs_nothing():
    rig = ManagerRig(2, 2, attached=False)
    rig.parent(m.Audit(1, [(1, 2, 0)], [], False))
    gang = GangPlacement("m1", (GangMember("n1", "", 0, 2), GangMember("n2", "", 0, 2)))
    for name, blocks in (("n1", [Block(block(1, 1, PAIR).template, 1, 1, gang=gang)]), ("n2", [])):
        rig.hello(name)
        request, nodes = m.GangRequest(1, 0, name, "m1", Needs(nodes=1)), rig.holding(name).nodes
        turn = rig.child(name, m.AuditReply(rig.audits[name].number, blocks, nodes, (request,), grants(name, 1).grants))
        assert not turn.down
    assert requested(rig.child("n1", m.Done(1, 2, 0))) == {"n1": [], "n2": []}


def test_a_launcher_serves_a_gangs_request_before_its_queue_and_stops_the_task_when_it_goes():
    rig = LauncherRig(2)
    rig.assign(block(1, 1), block(2, 1, name="g"), block(3, 1, name="h"))
    assert not rig.parent(m.GangRequests([m.GangRequest(9, 0, "n1", "root", Needs(nodes=1))])).up
    assert not rig.ran(1).started
    (granted,) = [message for message in rig.ran(2).up if isinstance(message, m.GangGrants)]
    gang = GangPlacement("root", (granted.grants[0].member,))
    assert rig.assign(Block(block(9, 1, PAIR).template, 9, 1, gang=gang)).started == [(9, 10)]
    rig.turn_out_slow(9)
    assert rig.parent(m.GangRequests([])).of(e.KillTask) == [e.KillTask(rig.slots[9])]
    assert rig.ran(9).started == [(3, 4)]


def test_a_node_has_no_more_gangs_at_once_than_its_network_takes():
    rig = RootRig(Capacity(4, gangs=1), Capacity(4, gangs=1), Capacity(4, gangs=1))
    assert requested(rig.submit(tasks(2, Needs(ranks=5)))) == {"n1": [1], "n2": [1]}
    rig = RootRig(4, 4, 4)
    assert requested(rig.submit(tasks(2, Needs(ranks=5))))["n2"] == [1, 2]
