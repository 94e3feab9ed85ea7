"""Ranks without MPI across hosts, the failure of a rank, and tasks that call srun on their own nodes."""

import os
import socket

import pytest

import covey

FAILS_ON_RANK_3 = 'if [ "${RANK:-$SLURM_PROCID}" = 3 ]; then echo no input >&2; exit 3; else sleep 600; fi'


@pytest.mark.parametrize("pilot", ["slurm:nodes=2,cores=2,walltime=5m", "ssh:hosts=n[1-2],cores=2"])
def test_a_gang_without_mpi_spans_hosts_and_stops_when_a_rank_fails(cluster, pilot, capsys):
    def where():
        print("from", os.environ["RANK"])
        return socket.gethostname(), os.environ["LOCAL_RANK"], os.environ["MASTER_ADDR"], os.urandom(100_000)

    with covey.Ensemble(pilots=[pilot]) as ens:
        gang = ens.options(ranks=4, mpi="none")
        hosts, local_ranks, masters, blobs = zip(*gang.submit(where).result(), strict=True)
        assert hosts[0] == hosts[1] != hosts[2] == hosts[3] and set(masters) == {hosts[0]}
        assert local_ranks == ("0", "1", "0", "1") and set(map(len, blobs)) == {100_000}
        assert sorted(capsys.readouterr().out.splitlines()) == [f"from {rank}" for rank in range(4)]
        for launcher in ["none", "srun"] if pilot.startswith("slurm") else ["none"]:
            error = gang.options(mpi=launcher).command(FAILS_ON_RANK_3).exception()
            assert (error.cause, error.returncode) == ("exit", 3) and "no input" in error.stderr
            cluster.until(lambda: not any("sleep 600" in process for process in cluster.strays()))


def test_srun_and_the_variables_of_a_task_with_nodes_cover_only_those(cluster):
    line = "echo $COVEY_HOSTS $SLURM_NNODES $(scontrol show hostnames) $(srun hostname | sort) $(srun -N1 hostname)"
    both_run = "touch $COVEY_TASK_ID; until [ -e 1 -a -e 2 ]; do sleep 0.05; done"
    with covey.Ensemble(pilots=["slurm:nodes=4,cores=1,walltime=5m"]) as ens:
        for future in [ens.options(nodes=2).command(f"{both_run}; {line}") for _ in range(2)]:
            hosts, count, *others = future.result().stdout.split()
            first, second = sorted(hosts.split(","))
            assert [count, *others] == ["2", first, second, first, second, first]
