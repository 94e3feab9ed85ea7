import random

import pytest
from core.rigs import tasks

from covey.core.replay import ReplayedState
from covey.core.task_table import ENDED, TRANSITIONS, IllegalTransition, TaskState, TaskTable
from covey.model.errors import RunError
from covey.model.journal_records import Began, Ended, Finished, Requeued, RunCounts, Submitted
from covey.model.task_spec import Failure, Needs


def table_of(count):
    table = TaskTable()
    table.apply(Submitted(1, 0, [tasks(count)]))
    return table


@pytest.mark.parametrize("before", TaskState)
@pytest.mark.parametrize("after", TaskState)
def test_a_transition_is_made_only_if_the_table_lists_it(before, after):
    table = table_of(3)
    table.move(2, 3, before)
    if after in TRANSITIONS[before]:
        table.move(2, 3, after)
        assert [table.state(id) for id in (1, 2, 3)] == ["pending", after, "pending"]
    else:
        with pytest.raises(IllegalTransition, match=f"task 2 cannot go from {before} to {after}"):
            table.move(2, 3, after)


def test_a_task_cannot_end_twice_nor_succeed_while_it_waits_nor_change_before_it_exists():
    table = table_of(2)
    table.apply(Ended(1, 2, 0))
    table.move(2, 3, TaskState.BLOCKED)
    for record in Ended(1, 2, 0, Failure("exit")), Ended(2, 3, 0), Ended(3, 4, 0), Submitted(9, 0, [tasks()]):
        with pytest.raises(IllegalTransition):
            table.apply(record)


def test_an_array_that_ends_in_order_stays_a_few_entries():
    table = table_of(10**8)
    table.move(1, 10**8 + 1, TaskState.READY)
    for first in range(1, 5000, 10):
        table.apply(Ended(first, first + 10, 0))
    assert table.states(1, table.next_id) == [(1, 5001, "done"), (5001, 10**8 + 1, "ready")]


@pytest.mark.parametrize("seed", range(20))
def test_ranges_give_the_same_answers_as_a_state_for_each_task(seed):
    rng = random.Random(seed)
    table, states = table_of(3000), dict.fromkeys(range(1, 3001), TaskState.PENDING)
    for _ in range(3000):
        first = rng.randint(1, 3000)
        ids = range(first, min(first + rng.choice([1, 1, 1, 2, 5]), 3001))
        state = rng.choice(sorted(frozenset.intersection(*(TRANSITIONS[states[id]] for id in ids))))
        table.move(ids.start, ids.stop, state)
        states.update(dict.fromkeys(ids, state))
    assert {id: state for first, end, state in table.states(1, 3001) for id in range(first, end)} == states
    assert all(table.count(state) == list(states.values()).count(state) for state in TaskState)
    unended = [id for first, end in table.unended(1, 3001) for id in range(first, end)]
    assert unended == [id for id in states if states[id] not in ENDED] and table.unended_count == len(unended)


def test_reused_tasks_are_counted_apart_even_when_a_resume_takes_them_up_again():
    table = TaskTable()
    table.apply(Submitted(1, 0, [tasks(2), tasks(3, reused=True)]))
    for record in Ended(2, 6, 0), Requeued(3, 6, 1, 1, Needs()), Ended(3, 5, 1):
        table.apply(record)
    assert table.run_counts("running", with_running=True) == RunCounts("running", waiting=2, done=1, reused=2)


def test_a_reader_of_a_live_run_takes_the_roots_word_over_a_success_that_it_read_first():
    replayed = ReplayedState()
    for record in Submitted(1, 0, [tasks(3)]), Began(3, 0, 1, 0.0), Finished(1, 0, 1, 0.0, [1.0, 2.0]):
        replayed.add(record)
    assert [replayed.tasks.state(id) for id in (1, 2, 3)] == ["done", "done", "running"]
    for record in Ended(1, 2, 0, Failure("cancelled")), Requeued(2, 4, 1, 2, Needs()):
        replayed.add(record)
    assert [replayed.tasks.state(id) for id in (1, 2, 3)] == ["cancelled", "pending", "pending"]
    assert not replayed.running


def test_journals_that_contradict_each_other_are_a_clear_error():
    with pytest.raises(RunError, match="task 4 cannot become done, since it was never submitted"):
        ReplayedState().add(Ended(1, 5, 0))
