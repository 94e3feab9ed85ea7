"""The order of a queue, and how it cuts blocks."""

from random import Random

import pytest
from core.rigs import block, spans

from covey.core.task_queue import TaskQueue
from covey.model.task_spec import Block, Needs, Template

SHAPES = [Needs(), Needs(cores=2), Needs(gpus=500)]


def test_higher_priority_goes_first_then_the_deeper_task_then_the_lower_id():
    queue = TaskQueue()
    for each in block(5), block(1, priority=-1), block(4), block(8, level=1), block(9, priority=2):
        queue.push(each)
    assert [each.first for each in queue.pop_blocks(Needs(), 9)] == [9, 8, 4, 5, 1]


def test_a_task_that_comes_back_passes_the_rest_of_its_array():
    queue = TaskQueue()
    queue.push(block(1, 10**8))
    queue.pop(Needs(), 10)
    queue.push(block(5))
    assert spans(queue.pop_blocks(Needs(), 2)) == [(5, 6), (11, 12)]


def test_a_block_is_cut_with_its_arguments_or_its_index():
    queue = TaskQueue()
    queue.push(Block(Template(), 1, 4, [b"a", b"b", b"c", b"d"]))
    queue.push(Block(Template(), 5, 10**8, index=(100, 10)))
    assert [each.args for each in queue.remove(2, 3)] == [[b"b"]]
    assert [each.index for each in queue.remove(5, 7)] == [(100, 10)]
    taken = queue.pop_blocks(Needs(), 6)
    assert spans(taken) == [(1, 2), (3, 5), (7, 10)]
    assert [each.args or each.index for each in taken] == [[b"a"], [b"c", b"d"], (120, 10)]
    assert len(queue) == 10**8 - 5


@pytest.mark.parametrize("seed", range(40))
def test_a_queue_behaves_as_a_sorted_list_of_tasks(seed):
    rng, queue, model = Random(seed), TaskQueue(), {}

    def order(needs):
        ids = [id for id, template in model.items() if template.needs == needs]
        return sorted(ids, key=rank)

    def rank(id):
        return -model[id].priority, -model[id].level, id

    for _ in range(200):
        first, count, needs = rng.randrange(80), rng.randint(1, 8), rng.choice(SHAPES)
        step = rng.choice(["push", "push", "push", "pop", "remove"])
        gone = []
        if step == "push" and not any(id in model for id in range(first, first + count)):
            pushed = block(first, count, needs, priority=rng.randrange(2), level=rng.randrange(2))
            queue.push(pushed)
            model |= dict.fromkeys(range(first, first + count), pushed.template)
        elif step == "pop":
            gone = [id for span in spans(queue.pop_blocks(needs, count)) for id in range(*span)]
            assert gone == order(needs)[:count]
        elif step == "remove":
            gone = [id for span in spans(queue.remove(first, first + count)) for id in range(*span)]
            assert gone == [id for id in range(first, first + count) if id in model]
        for id in gone:
            del model[id]
        assert {id: each.template for each in queue for id in range(each.first, each.end)} == model
        assert len(queue) == len(model)
        assert [queue.count(shape) for shape in SHAPES] == [len(order(shape)) for shape in SHAPES]
        assert queue.shapes() == sorted(filter(order, SHAPES), key=lambda shape: rank(order(shape)[0]))
