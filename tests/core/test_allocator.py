"""Which cores and GPUs a task gets, and which tasks may pass one that waits."""

from covey.core.events import ResourceLease
from covey.core.launcher.allocator import NodeAllocator
from covey.core.launcher.backfill import BackfillReservation
from covey.model.nodes import Capacity
from covey.model.task_spec import GPU, Needs


def test_a_task_stays_within_a_numa_domain_and_leaves_whole_ones_free():
    allocator = NodeAllocator(Capacity(8, domains=(4, 4)))
    assert [allocator.allocate(Needs(cores=n)).cores for n in (1, 2, 4, 1)] == [(0,), (1, 2), (4, 5, 6, 7), (3,)]
    assert allocator.allocate(Needs()) is None


def test_a_task_spans_domains_only_if_none_holds_it():
    allocator = NodeAllocator(Capacity(12, domains=(4, 4, 4)))
    allocator.allocate(Needs(cores=2))
    assert allocator.allocate(Needs(cores=3)).cores == (4, 5, 6)
    assert allocator.allocate(Needs(cores=6)).cores == (8, 9, 10, 11, 2, 3)


def test_fractions_share_the_fullest_gpu_that_has_room():
    allocator = NodeAllocator(Capacity(8, gpus=3))
    assert [allocator.allocate(Needs(gpus=n)).gpus for n in (500, 600, 400, 500, GPU)] == [(0,), (1,), (1,), (0,), (2,)]
    assert allocator.allocate(Needs(gpus=1)) is None


def test_a_fraction_is_never_split_over_two_gpus():
    allocator = NodeAllocator(Capacity(8, gpus=2))
    allocator.allocate(Needs(gpus=600, ranks=2))
    assert allocator.allocate(Needs(gpus=500)) is None
    assert allocator.shortages(Needs(gpus=500)) == (False, True, False)


def test_an_allocation_that_fails_takes_nothing_and_a_release_gives_all_back():
    allocator = NodeAllocator(Capacity(4, gpus=2, memory=100))
    lease = allocator.allocate(Needs(gpus=GPU, memory=30, ranks=2))
    assert lease == ResourceLease((0, 1), (0, 1), GPU, 60)
    assert allocator.allocate(Needs(gpus=1, memory=10)) is None
    assert allocator.allocate(Needs(memory=41)) is None
    assert allocator.free == (2, 0, 40)
    allocator.release(lease)
    assert allocator.allocate(Needs(nodes=1)) == ResourceLease((0, 1, 2, 3), (0, 1), GPU, 100)


def test_a_task_may_pass_if_it_ends_before_the_first_could_start():
    allocator = NodeAllocator(Capacity(4))
    running = [(due, allocator.allocate(Needs())) for due in (50.0, 20.0, 30.0)]
    reservation = BackfillReservation(allocator, Needs(cores=3), running, now=10.0)
    assert reservation.outlasts(20.0)
    assert not reservation.outlasts(20.1)
    assert not reservation.outlasts(None)
    assert not reservation.take_unneeded(Needs())


def test_tasks_may_pass_on_cores_that_a_task_waiting_for_a_gpu_will_not_need():
    allocator = NodeAllocator(Capacity(4, gpus=1))
    reservation = BackfillReservation(
        allocator, Needs(cores=2, gpus=GPU), [(0.0, allocator.allocate(Needs(gpus=GPU)))], now=0.0
    )
    assert [reservation.take_unneeded(Needs()) for _ in range(3)] == [True, True, False]


def test_a_passing_task_cannot_fragment_the_gpu_that_the_first_will_need():
    allocator = NodeAllocator(Capacity(8, gpus=3, memory=10))
    running = [(0.0, allocator.allocate(Needs(gpus=700, memory=5))) for _ in range(2)]
    assert not BackfillReservation(allocator, Needs(gpus=GPU, memory=5), running, now=0.0).take_unneeded(
        Needs(gpus=500)
    )
