from covey.core.events import ResourceLease
from covey.core.launcher.allocator import BackfillReservation, NodeAllocator
from covey.model.nodes import Capacity
from covey.model.task_spec import GPU, Needs


def test_a_task_stays_within_a_numa_domain_and_leaves_whole_ones_free():
    pool = NodeAllocator(Capacity(8, domains=(4, 4)))
    assert [pool.book(Needs(cores=n)).cores for n in (1, 2, 4, 1)] == [(0,), (1, 2), (4, 5, 6, 7), (3,)]
    assert pool.book(Needs()) is None


def test_a_task_spans_domains_only_if_none_holds_it():
    pool = NodeAllocator(Capacity(12, domains=(4, 4, 4)))
    pool.book(Needs(cores=2))
    assert pool.book(Needs(cores=3)).cores == (4, 5, 6)
    assert pool.book(Needs(cores=6)).cores == (8, 9, 10, 11, 2, 3)


def test_fractions_share_the_fullest_gpu_that_has_room():
    pool = NodeAllocator(Capacity(8, gpus=3))
    assert [pool.book(Needs(gpus=n)).gpus for n in (500, 600, 400, 500, GPU)] == [(0,), (1,), (1,), (0,), (2,)]
    assert pool.book(Needs(gpus=1)) is None


def test_a_fraction_is_never_split_over_two_gpus():
    pool = NodeAllocator(Capacity(8, gpus=2))
    pool.book(Needs(gpus=600, ranks=2))
    assert pool.book(Needs(gpus=500)) is None
    assert pool.lacks(Needs(gpus=500)) == (False, True, False)


def test_a_booking_that_fails_takes_nothing_and_a_release_gives_all_back():
    pool = NodeAllocator(Capacity(4, gpus=2, memory=100))
    booking = pool.book(Needs(gpus=GPU, memory=30, ranks=2))
    assert booking == ResourceLease((0, 1), (0, 1), GPU, 60)
    assert pool.book(Needs(gpus=1, memory=10)) is None
    assert pool.book(Needs(memory=41)) is None
    assert pool.free == (2, 0, 40)
    pool.release(booking)
    assert pool.book(Needs(nodes=1)) == ResourceLease((0, 1, 2, 3), (0, 1), GPU, 100)


def test_a_task_may_pass_if_it_ends_before_the_first_could_start():
    pool = NodeAllocator(Capacity(4))
    running = [(due, pool.book(Needs())) for due in (50.0, 20.0, 30.0)]
    reservation = BackfillReservation(pool, Needs(cores=3), running, now=10.0)
    assert reservation.outlasts(20.0)
    assert not reservation.outlasts(20.1)
    assert not reservation.outlasts(None)
    assert not reservation.spares(Needs())


def test_tasks_may_pass_on_cores_that_a_task_waiting_for_a_gpu_will_not_need():
    pool = NodeAllocator(Capacity(4, gpus=1))
    reservation = BackfillReservation(pool, Needs(cores=2, gpus=GPU), [(0.0, pool.book(Needs(gpus=GPU)))], now=0.0)
    assert [reservation.spares(Needs()) for _ in range(3)] == [True, True, False]


def test_a_passing_task_cannot_fragment_the_gpu_that_the_first_will_need():
    pool = NodeAllocator(Capacity(8, gpus=3, memory=10))
    running = [(0.0, pool.book(Needs(gpus=700, memory=5))) for _ in range(2)]
    assert not BackfillReservation(pool, Needs(gpus=GPU, memory=5), running, now=0.0).spares(Needs(gpus=500))
