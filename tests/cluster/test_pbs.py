"""A PBS pilot on the test bed's hosts. The batch system is a mock; the tree and MPI are real."""

import os
import socket
import sys
from pathlib import Path

import pytest
from support import status_of

from covey import Ensemble

MOCK_PBS = Path(__file__).with_name("mock_pbs.py")


@pytest.mark.parametrize("launcher", ["pbsdsh", "mpiexec"])
def test_a_pilot_starts_its_tree_and_runs_mpi_across_hosts(cluster, monkeypatch, launcher):
    home = Path("pals/bin").absolute()
    home.mkdir(parents=True)
    for name in ("qsub", "qstat", "qdel", launcher):
        (home / name).write_text(f'#!/bin/sh\nPBS_HOME={home} exec {sys.executable} {MOCK_PBS} {name} "$@"\n')
        (home / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(home), prepend=":")
    setup = "export LOADED=yes; ulimit -s 5000; umask 27"
    env = {"COVEY_MPIEXEC": "mpiexec", "HYDRA_RMK": "user", "HYDRA_LAUNCHER": "ssh"}
    with Ensemble(dir="run", pilots=[f"pbs:nodes=2,cores=2,walltime=5m,setup={setup}"]) as ens:
        view = ens.options(ranks=4, env=env)
        assert view.submit(socket.gethostname).result() == ["n1", "n1", "n2", "n2"]
        assert view.submit(os.getenv, "LOADED").result() == ["yes"] * 4
        assert ens.options(nodes=1).command("echo $(ulimit -s) $(umask)").result().stdout == "5000 0027\n"
        assert "needs 0:10:00" in str(ens.options(estimate="10m").submit(int).exception())
        assert {node["host"] for node in status_of("run")["nodes"]} == {"head", "n1", "n2"}
    cluster.await_nothing_left()
    assert not list(Path().glob(".covey-*"))
