"""Starts and successes that are held back, merged, and hurried once something waits for them."""

import pickle
from itertools import pairwise
from random import Random

from core.rigs import LauncherRig, ManagerRig, RootRig, block, failed, in_bulk, tasks
from msgspec.structs import replace

from covey.core import events as e
from covey.core.bulk_reports import ReportBuffer, split_report
from covey.model import client_messages as r
from covey.model import tree_messages as m
from covey.model.id_masks import PAGE_IDS
from covey.model.id_ranges import RangeMap
from covey.model.journal_records import Ended, Requeued, RunCounts
from covey.model.task_spec import EACH


def counts(turn):
    return turn.of(e.WriteStatus)[-1].counts


def test_reports_keep_every_id_with_its_own_result_however_they_are_cut():
    rng = Random(0)
    ids = range(PAGE_IDS - 300, PAGE_IDS + 300)
    for _ in range(30):
        done = rng.sample(ids, rng.randint(1, len(ids)))
        buffer = ReportBuffer()
        for id in done:
            buffer.add_done(block(1, collect=True), id, id + 1, [b"%d" % id])
        placed = RangeMap()
        cuts = sorted(rng.sample(ids, 8))
        for first, end in pairwise(cuts):
            if rng.random() < 0.8:
                placed.put(first, end, first)
        told = {}
        for report in buffer.take():
            for part, value in split_report(report, placed):
                for message in part.as_messages():
                    assert placed.get(message.first, message.end) == [(message.first, message.end, value)]
                    told.update(zip(range(message.first, message.end), message.values, strict=True))
        assert told == {id: b"%d" % id for id in done if placed.at(id)}


def test_the_root_counts_scattered_successes_at_once_and_journals_them_as_one_block():
    rig = RootRig(4)
    rig.submit(tasks(100))
    turn = rig.child("n1", in_bulk(range(1, 101, 2), started=[2, 4]))
    assert (turn.writes, counts(turn)) == ([], RunCounts("running", waiting=48, running=2, done=50))
    turn = rig.child("n1", in_bulk(range(2, 101, 2)))
    assert counts(turn) == RunCounts("running", done=100)
    assert turn.writes == [Ended(1, 101, 0)]


def test_a_straggler_does_not_keep_its_block_out_of_the_journal():
    rig = RootRig(4)
    rig.submit(tasks(2000))
    turn = rig.child("n1", in_bulk(set(range(1, 2001)) - {700}, started=[700]))
    assert turn.writes == [Ended(1, 700, 0), Ended(701, 2001, 0)]


def test_the_results_of_a_map_reach_the_client_as_the_very_bytes_that_came_and_only_once():
    rig = RootRig(4)
    rig.submit(tasks(4, collect=True, bulk=True))
    report = in_bulk([2, 4], results=True)
    [reply] = rig.child("n1", report).told
    assert reply == r.BulkResults(1, b"\x0a", report.values) and reply.values is report.values
    turn = rig.child("n1", in_bulk([1, 3], results=True))
    assert ([type(reply) for reply in turn.told], turn.writes) == ([r.BulkResults], [Ended(1, 5, 0)])


def test_a_lost_nodes_held_successes_stand_and_its_running_tasks_have_had_an_attempt():
    rig = RootRig(4)
    rig.submit(tasks(4))
    rig.child("n1", in_bulk([2], started=[3]))
    writes = rig.wait(12, silent=["n1"]).writes
    assert Ended(2, 3, 0) in writes
    attempts = {(each.first, each.end): each.attempt for each in writes if isinstance(each, Requeued)}
    assert attempts == {(1, 2): 1, (3, 4): 2, (4, 5): 1}


def test_a_failure_releases_the_successes_that_are_all_that_is_left_of_its_block():
    rig = RootRig(4)
    rig.submit(tasks(3))
    rig.child("n1", in_bulk([1, 3]))
    rig.child("n1", failed(2, "n1"))
    assert counts(rig.client(r.Close(True))) == RunCounts("failed", done=2, failed=1)


def test_a_late_dependant_starts_at_once_on_a_held_success_and_is_followed_down_otherwise():
    rig = RootRig(8)
    rig.submit(tasks(6))
    rig.child("n1", in_bulk([2]))
    assert rig.submit(tasks(after=((2, 1),))).assigned == {"n1": [(7, 8)]}
    assert rig.submit(tasks(after=((4, 1),))).down == {"n1": [m.Await(4, 5, EACH)]}
    assert rig.client(r.Wait(1, [(5, 7)])).down == {"n1": [m.Await(5, 7, (5, 7))]}
    assert rig.child("n1", in_bulk([5, 6])).told == [r.Answer(1, succeeded=True)]


def test_a_busy_launcher_reports_tasks_that_are_awaited_together_with_the_last_of_them():
    rig = LauncherRig(1)
    rig.assign(replace(block(1, 2), awaited=(1, 3)), block(3, 100))
    assert rig.ran(1).up == []
    assert rig.ran(2).up == [in_bulk([1, 2])]
    assert rig.ran(3).up == []
    assert rig.parent(m.Await(3, 5, EACH)).up == [in_bulk([3])]
    assert rig.ran(4).up == [m.Done(4, 5, 0)]


def test_a_manager_merges_its_launchers_results_in_the_order_of_their_ids():
    rig = ManagerRig(1, 1)
    rig.parent(m.Assign(block(1, 100, collect=True, bulk=True)))
    assert rig.child("n2", in_bulk([2, 4], results=True)).up == []
    assert rig.child("n1", in_bulk([1], started=[3], results=True)).up == []
    rig.now = 0.99
    assert rig.turn().up == [in_bulk([1, 2, 4], started=[3], results=True)]


def test_a_long_result_of_a_map_is_not_held():
    rig = ManagerRig(1, 1)
    rig.parent(m.Assign(block(1, 100, collect=True, bulk=True)))
    done = m.Done(1, 2, 0, [pickle.dumps(bytes(10_000))])
    assert rig.child("n1", done).up == [done]
