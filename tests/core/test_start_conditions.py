import random

import pytest
from core.rigs import RootRig, block, failed, tasks
from msgspec.structs import replace

from covey.core import events as e
from covey.core.dependency_evaluator import Verdict
from covey.core.replay import ReplayedState
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.model.journal_records import Began, Ended, Updated
from covey.model.start_conditions import parse_clauses
from covey.model.task_spec import Failure, When, WhenUpdate


def waiting(text="", count=1, name=None, estimate=None, **when):
    made = tasks(count, when=When(parse_clauses(text) if text else (), **when), estimate=estimate)
    return replace(made, template=replace(made.template, name=name))


def handed(turn):
    return sorted(id for first, end in turn.assigned.get("n1", []) for id in range(first, end))


def causes(turn):
    ended = [record for record in turn.writes if isinstance(record, Ended) and record.failure]
    return {id: record.failure.cause for record in ended for id in range(record.first, record.end)}


def done(id, epoch=0):
    return m.Done(id, id + 1, epoch)


def update(rig, first, end, text=None, **fields):
    clauses = None if text is None else parse_clauses(text) if text else ()
    return rig.client(r.Update(9, [(first, end)], WhenUpdate(clauses, **fields)))


@pytest.mark.parametrize(
    ("text", "outcomes", "fate"),
    [
        ("afterok:1:2", "dd", "starts"),
        ("afterok:1:2", "f", "fails"),
        ("afterany:1-2", "fd", "starts"),
        ("afternotok:1", "f", "starts"),
        ("afternotok:1", "d", "fails"),
        ("afternotok:1-2", "fd", "starts"),
        ("afternotok:1:2", "fd", "fails"),
        ("afterok:1?afterok:2", "d", "starts"),
        ("afterok:1?afterok:2", "fd", "starts"),
        ("afterok:1?afterok:2", "ff", "fails"),
        ("afterok:1,afternotok:2", "df", "starts"),
        ("after:1:2", "sf", "starts"),
    ],
)
@pytest.mark.parametrize("late", [False, True])
def test_each_kind_is_decided_by_its_last_outcome_and_no_earlier(text, outcomes, fate, late):
    rig = RootRig(8)
    rig.submit(tasks(2))
    if not late:
        rig.submit(waiting(text))
    turns = []
    for id, outcome in enumerate(outcomes, 1):
        turns.append(rig.child("n1", {"d": done(id), "f": failed(id, "n1"), "s": m.Started(id, id + 1, 0)}[outcome]))
    *earlier, last = turns + ([rig.submit(waiting(text))] if late else [])
    assert not any(handed(turn) or 3 in causes(turn) for turn in earlier)
    assert (handed(last), causes(last).get(3)) == (([3], None) if fate == "starts" else ([], "dependency"))


def test_aftercorr_pairs_tasks_across_submissions_and_the_rest_wait_for_all():
    rig = RootRig(8)
    rig.submit(tasks(3))
    series = waiting("aftercorr:1-3", 2)
    rig.submit(series)
    rig.submit(series)
    assert handed(rig.child("n1", done(3))) == [6]
    turn = rig.child("n1", done(1), failed(2, "n1"))
    assert (handed(turn), causes(turn)) == ([4], {2: "exit", 5: "dependency", 7: "dependency"})


def test_singletons_of_one_name_run_one_at_a_time_and_in_order():
    rig = RootRig(8)
    named = [
        waiting(name="a"),
        waiting("singleton", 2, "a"),
        waiting("singleton", 1, "b"),
        waiting("singleton", 1, "a"),
    ]
    assert handed(rig.submit(*named)) == [1, 4]
    assert [handed(rig.child("n1", message)) for message in (failed(1, "n1"), done(2), done(3))] == [[2], [3], [5]]
    assert "needs a name" in rig.submit(waiting("singleton")).told[0].reason
    assert rig.submit(waiting("afterany:6")).told == [r.Refused("there is no task 6 to wait for")]


def test_start_times_and_delays():
    rig = RootRig(8)
    rig.submit(tasks(), waiting(begin=3.0))
    rig.submit(waiting("after:1+4s"))
    rig.wait(1)
    rig.child("n1", m.Started(1, 2, 0))
    assert [handed(rig.wait(1)) for _ in range(4)] == [[], [2], [], [3]]


def test_a_deadline_ends_what_cannot_make_it_and_kills_what_has_not():
    rig = RootRig(8)
    rig.submit(waiting(deadline=5.0, estimate=3), waiting(deadline=5.0, estimate=3, held=True))
    rig.child("n1", m.Started(1, 2, 0))
    assert [causes(rig.wait(1)) for _ in range(4)] == [{}, {2: "timeout"}, {}, {}]
    assert rig.wait(1).down["n1"] == [m.Cancel([(1, 2)], "kill")]
    assert causes(rig.child("n1", failed(1, "n1", "cancelled"))) == {1: "timeout"}


def test_an_update_is_journalled_and_replaces_dependencies_but_not_inputs():
    rig = RootRig(8)
    rig.submit(tasks(2, collect=True), tasks(2, after=((-1, 1),), inputs=((-2, None),)))
    turn = update(rig, 3, 4, "")
    assert (turn.writes[0], turn.told, handed(turn)) == (Updated(3, 4, WhenUpdate(())), [r.Answer(9)], [])
    assert [(b.first, b.inputs) for b in rig.child("n1", m.Done(2, 3, 0, [b"x"])).blocks["n1"]] == [(3, [b"x"])]
    assert handed(rig.child("n1", done(1))) == [4]


def test_a_task_that_was_handed_down_is_called_back_to_be_held():
    rig = RootRig(1)
    rig.submit(tasks(2))
    assert update(rig, 1, 3, held=True).down["n1"] == [m.Cancel([(1, 3)], "withdraw")]
    turn = rig.child("n1", m.Started(1, 2, 0), m.Failed(2, 3, 0, Failure("cancelled")))
    assert (causes(turn), handed(turn)) == ({}, [])
    assert not rig.client(r.Close(when_done=True)).of(e.Exit) + rig.child("n1", done(1)).of(e.Exit)
    assert handed(update(rig, 1, 3, held=False)) == [2]


def test_updates_that_are_refused():
    rig = RootRig(8)
    rig.submit(tasks(), tasks(after=((-1, 1),)), tasks(after=((-2, 1),)))
    rig.child("n1", m.Started(1, 2, 0))
    for id, text, reason in [
        (1, "", "has started"),
        (2, "afterany:3", "cycle"),
        (4, "", "no task 4"),
        (2, "7", "no task 7"),
    ]:
        turn = update(rig, id, id + 1, text)
        assert reason in turn.told[0].reason and not turn.writes


def test_a_patient_task_can_be_rescued_until_the_run_closes():
    rig = RootRig(8)
    rig.submit(tasks())
    rig.submit(waiting("afterok:1", 2, wait_if_unsatisfiable=True))
    rig.submit(waiting("afterany:3", wait_if_unsatisfiable=True), waiting(held=True, wait_if_unsatisfiable=True))
    assert causes(rig.child("n1", failed(1, "n1"))) == {1: "exit"}
    assert handed(update(rig, 2, 3, "afterany:1")) == [2]
    assert causes(rig.client(r.Close(when_done=True))) == {}
    turn = rig.child("n1", done(2, epoch=1))
    assert causes(turn) == dict.fromkeys([3, 4, 5], "dependency") and turn.of(e.Exit)


def test_a_resumed_run_keeps_conditions_and_updates_and_leaves_what_runs():
    old = RootRig(8)
    old.submit(tasks(2))
    old.submit(waiting("afterany:1"), waiting("afterany:2"), waiting("afterany:2"))
    old.child("n1", failed(1, "n1"))
    update(old, 5, 6, held=True)
    rig = RootRig(8, journal=[*old.journal, Began(2, 0, 1, 0.0), Began(3, 0, 1, 0.0)])
    assert [claim[:2] for claim in rig.hello("n1").down["n1"][0].claims] == [(2, 3), (3, 4)]
    assert handed(rig.child("n1", rig.holding("n1", block(2), block(3)))) == [1]
    assert handed(rig.child("n1", done(2))) == [4]
    assert handed(update(rig, 5, 6, held=False)) == [5]


@pytest.mark.parametrize("seed", range(60))
def test_nothing_starts_too_early_and_everything_ends(seed):
    """Against the definitions, written out task by task, with the conditions as the journal has them."""
    pick, rig = random.Random(seed), RootRig(64)
    history, out, states = ReplayedState(), {}, {}

    def text(count):
        def one():
            first = pick.randint(1, count)
            kind = pick.choice(["afterok", "afterany", "afternotok", "aftercorr"])
            return f"{kind}:{first}-{pick.randint(first, min(count, first + 2))}"

        return pick.choice(",?").join(one() for _ in range(pick.randint(1, 3)))

    def holds(condition, id):
        ids = range(condition.first, condition.first + condition.count)
        if condition.kind == "aftercorr" and id - condition.origin < len(ids):
            ids = [ids[id - condition.origin]]
        seen = {states.get(each) for each in ids}
        wanted = {"afterany": True, "afternotok": "failed" in seen}.get(condition.kind, seen == {"done"})
        return None not in seen and wanted

    def take(turn):
        for record in turn.writes:
            history.add(record)
            if isinstance(record, Ended):
                states.update(dict.fromkeys(range(record.first, record.end), "failed" if record.failure else "done"))
        for each in turn.blocks.get("n1", []):
            for id in range(each.first, each.end):
                when = history.submitted.at(id)[0].template.when or When()
                assert all(any(holds(condition, id) for condition in clause) for clause in when.clauses)
                out[id] = each.epoch

    take(rig.submit(tasks(3)))
    for step in range(200):
        count, choice = history.next_id - 1, pick.random()
        if step < 40 and choice < 0.4:
            take(rig.submit(waiting(text(count), pick.randint(1, 3), wait_if_unsatisfiable=pick.random() < 0.5)))
        elif step < 40 and choice < 0.6 and (id := pick.randint(1, count)) not in out:
            take(update(rig, id, id + 1, text(count)))
        elif step == 40:
            take(rig.client(r.Close(when_done=True)))
        elif out:
            id = pick.choice(list(out))
            take(rig.child("n1", done(id, out.pop(id)) if choice < 0.85 else failed(id, "n1", epoch=out.pop(id))))
    assert len(states) == history.next_id - 1


def test_the_end_of_a_delay_is_journalled_so_that_readers_and_a_resumed_root_agree_on_it():
    rig = RootRig(8)
    rig.submit(tasks())
    rig.submit(waiting("after:1+4s"))
    rig.wait(2)
    rig.child("n1", m.Started(1, 2, 0))
    replayed = ReplayedState()
    for record in rig.journal:
        replayed.add(record)
    [(waiter, _)] = replayed.blocks(2, 3)
    check = replayed.start_check(waiter.template)
    assert [check.verdict(2, now) for now in (5.9, 6.0)] == [Verdict.WAITS_FOR_TASKS, Verdict.MAY_START]

    resumed = RootRig(8, journal=[*rig.journal, Began(1, 0, 1, 2.0)])
    resumed.hello("n1")
    resumed.child("n1", resumed.holding("n1", block(1)))
    assert (handed(resumed.wait(5)), handed(resumed.wait(1))) == ([], [2])
