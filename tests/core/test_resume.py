from core.rigs import RootRig, block, failed, tasks

from covey.core import events as e
from covey.model import tree_messages as m
from covey.model.journal_records import Began, Ended, Finished, Requeued, RunCounts
from covey.model.task_spec import Needs
from covey.model.value_refs import result_of


def finished(id, epoch=0):
    return Finished(id, epoch, 1, 0.0, [1.0], [b"value"])


def requeued(turn):
    return [(record.first, record.end, record.attempt) for record in turn.writes if isinstance(record, Requeued)]


def test_it_adopts_what_has_finished_leaves_what_runs_and_hands_out_the_rest():
    old = RootRig(2)
    old.submit(tasks(4))
    rig = RootRig(2, journal=[*old.journal, finished(1), finished(3, epoch=9), Began(2, 0, 1, 0.0)])
    assert rig.first_turn.writes == [Ended(1, 2, 0)]
    assert rig.first_turn.of(e.WriteStatus)[0].counts == RunCounts(waiting=2, running=1, done=1)
    assert rig.hello("n1").down["n1"][0].claims == [(2, 5, 0)]
    turn = rig.child("n1", rig.holding("n1", block(2)))
    assert (requeued(turn), turn.assigned) == ([(3, 5, 1)], {"n1": [(3, 5)]})
    assert rig.child("n1", m.Done(2, 3, 0)).writes == [Ended(2, 3, 0)]


def test_nothing_is_handed_out_until_every_child_has_answered():
    old = RootRig(1, 1)
    old.submit(tasks())
    rig = RootRig(1, 1, journal=old.journal)
    assert rig.join("n2").assigned == {}
    assert rig.join("n1").assigned == {"n1": [(1, 2)]}


def test_a_rescue_runs_what_failed_and_its_dependents_but_not_what_a_user_cancelled():
    old = RootRig(1)
    old.submit(tasks(), tasks(2, after=((-1, 1),)))
    old.client(m.Cancel([(3, 4)], "kill"))
    old.child("n1", failed(1, "n1"))
    rig = RootRig(1, journal=old.journal)
    assert requeued(rig.first_turn) == [(1, 2, 2), (2, 3, 1)]
    (again,) = rig.join("n1").blocks["n1"]
    assert (again.first, again.count) == (1, 1)
    assert rig.child("n1", m.Done(1, 2, again.epoch)).assigned == {"n1": [(2, 3)]}


def test_an_epoch_whose_record_was_lost_is_not_used_again():
    old = RootRig(1)
    old.submit(tasks(retries=1))
    used = old.child("n1", failed(1, "n1")).writes[0].epoch
    assert RootRig(1, journal=old.journal[:-1]).join("n1").blocks["n1"][0].epoch > used


def with_a_dependent():
    old = RootRig(1)
    old.submit(tasks(collect=True), tasks(inputs=((-1, None),)))
    old.child("n1", m.Done(1, 2, 0, [b"value"]))
    return old.journal


def test_a_dependent_reads_its_input_from_the_journal():
    (again,) = RootRig(1, journal=[*with_a_dependent(), finished(1)]).join("n1").blocks["n1"]
    assert (again.first, again.inputs) == (2, [result_of(1)])


def test_a_success_whose_result_a_power_cut_took_is_run_again_first():
    rig = RootRig(1, journal=[*with_a_dependent(), finished(1, epoch=9), Began(2, 0, 1, 0.0)])
    assert rig.first_turn.of(e.WriteStatus)[0].counts == RunCounts(waiting=2)
    assert rig.join("n1").assigned == {"n1": [(1, 2)]}


def test_tasks_that_run_on_still_hold_their_licences():
    licences, needs = (("licence", 1),), Needs(resources=(("licence", 1),))
    old = RootRig(4, resources=licences)
    old.submit(tasks(2, needs))
    rig = RootRig(4, resources=licences, journal=old.journal)
    rig.hello("n1")
    assert rig.child("n1", rig.holding("n1", block(1, needs=needs))).assigned == {}
    assert rig.child("n1", m.Done(1, 2, 0)).assigned == {"n1": [(2, 3)]}
