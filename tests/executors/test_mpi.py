"""Functions and commands with ranks, under a real MPI on one node."""

import os
import sys
from pathlib import Path

import pytest
from support import hold, holders, is_alive, wait_for

import covey

REPORT = "from mpi4py.MPI import COMM_WORLD as w; import os; found = w.gather({}); w.rank or print(found)"


def total(value):
    comm = covey.current().comm
    return comm.rank, comm.allreduce(value), os.getpid()


def test_a_function_gives_its_ranks_results_from_a_warm_world(ens):
    executor = ens.options(ranks=2)
    first, second = executor.submit(total, 3).result(), executor.submit(total, ens.submit(int, "5")).result()
    assert [found[:2] for found in first + second] == [(0, 6), (1, 6), (0, 10), (1, 10)]
    assert [found[2] for found in first] == [found[2] for found in second]
    assert [ranks[1][1] for ranks in executor.map(total, range(4))] == [0, 2, 4, 6]


def test_a_command_is_one_world_whose_ranks_have_their_own_cores_and_gpus(workdir):
    own = "(w.size, os.environ['CUDA_VISIBLE_DEVICES'], len(os.sched_getaffinity(0)), ':')"
    with covey.Ensemble(pilots=["local:cores=2,gpus=2"]) as ens:
        executor = ens.options(ranks=2, gpus=1)
        printed = executor.command([sys.executable, "-c", REPORT.format(own), ":"]).result().stdout
        assert printed == "[(2, '0', 1, ':'), (2, '1', 1, ':')]\n"
        assert executor.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == ["0", "1"]


def test_serial_and_mpi_tasks_share_a_node(workdir):
    with covey.Ensemble(3) as ens:
        futures = [ens.options(ranks=2).submit(hold, "release"), ens.submit(hold, "release")]
        wait_for(lambda: len(holders("release")) == 3)
        Path("release").touch()
        assert sorted([*futures[0].result(), futures[1].result()]) == sorted(holders("release"))


def test_a_rank_that_raises_while_the_others_wait_fails_the_task(ens):
    def lopsided():
        comm = covey.current().comm
        if comm.rank == 1:
            raise ValueError("rank one")
        comm.barrier()

    executor = ens.options(ranks=2)
    with pytest.raises(ValueError, match="rank one"):
        executor.submit(lopsided).result()
    assert executor.submit(lambda: os._exit(1)).exception().cause == "crash"
    assert [found[1] for found in executor.submit(total, 1).result()] == [2, 2]


def test_cancel_ends_all_ranks(ens):
    future = ens.options(ranks=2).submit(hold, "release")
    wait_for(lambda: len(holders("release")) == 2)
    ens.cancel(future)
    assert not any(map(is_alive, holders("release")))


def test_what_ranks_print_belongs_to_the_task(ens, capsys):
    ens.options(ranks=2).submit(lambda: os.write(1, b"rank %d\n" % covey.current().comm.rank)).result()
    assert sorted(capsys.readouterr().out.splitlines()) == ["rank 0", "rank 1"]
