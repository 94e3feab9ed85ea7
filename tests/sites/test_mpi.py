"""The launch lines of MPIs that the test bed lacks, and the share that each rank then gets."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import covey

from covey.executors.mpi.launch import MpiWrapper
from covey.model.pilots import Allocation, Host
from covey.model.task_spec import GangMember, Template
from covey.system.launch_spec import LaunchSpec

SHOW = "echo $CUDA_VISIBLE_DEVICES $OMP_NUM_THREADS"
CRAY, INTEL = "/opt/cray/pe/lib64/libmpi_gnu_123.so.12", "/opt/intel/oneapi/mpi/2021.9/lib/release/libmpi.so.12"


@pytest.fixture
def launch(program):
    def build(library, system, ranks, **variables):
        program("ldd", f"\tlibmpi.so => {library} (0x1)\n")
        program("srun", "MPI plugin types are...\n\tnone\n\tpmi2\n\tpmix\n\tcray_shasta\n")
        program("scontrol", "TaskPlugin              = task/affinity,task/cgroup\n")
        program("solver")
        gang = [GangMember(h, h, n, 3 * n, (), tuple("0123"[:n]), "nvidia") for h, n in zip("ab", ranks, strict=True)]
        allocation = Allocation(system, (Host("a"), Host("b")), facts=(("job", "7"),))
        env = {**os.environb, **{name.encode(): value.encode() for name, value in variables.items()}}
        wrapper = MpiWrapper(Template(), gang, allocation, pin=False, program=[b"solver"])
        argv = wrapper(LaunchSpec([b"sh", b"-c", SHOW.encode()], env)).argv
        return list(map(os.fsdecode, argv[1:-3])), os.path.basename(argv[0]).decode(), argv[-3:]

    return build


def test_pals_is_given_hosts_and_each_rank_finds_its_own_share(program, launch):
    program("mpiexec", folder="cray/pals/1.2/bin")
    options, launcher, rank = launch(CRAY, "pbs", (2, 2))
    assert [launcher, *options] == "mpiexec -n 4 --cpu-bind none --no-transfer --hosts a,b --ppn 2".split()  # noqa: SIM905
    printed = [subprocess.check_output(rank, env={"PALS_RANKID": str(n)}, text=True) for n in range(4)]
    assert printed == ["0 3\n", "1 3\n"] * 2
    options, _, _ = launch(CRAY, "pbs", (2, 1))
    assert options[-4:-1] == ["--ppn", "1", "--hostfile"] and Path(options[-1]).read_text() == "a\na\nb\n"


@pytest.mark.parametrize("library", [CRAY, "/opt/cray/pe/mpich/8.1.32/ofi/gnu/12.3/lib-abi-mpich/libmpi.so.12"])
def test_crays_mpi_under_slurm_takes_the_sites_own_plug_in(launch, library):
    options, launcher, _ = launch(library, "slurm", (2, 2))
    assert launcher == "srun" and "--ntasks-per-node=2" in options and not any("--mpi" in word for word in options)
    assert "--cpu-bind=none" in options


def test_intel_mpi_goes_through_srun_only_if_it_has_slurms_pmi_library(program, launch):
    program("mpiexec", "Intel(R) MPI Library for Linux* OS, Version 2021.9\n")
    options, launcher, _ = launch(INTEL, "slurm", (2, 1))
    assert [launcher, *options[:3]] == ["mpiexec", "-n", "3", "-machinefile"]
    assert Path(options[3]).read_text() == "a:2\nb:1\n"
    options, launcher, _ = launch(INTEL, "slurm", (2, 1), I_MPI_PMI_LIBRARY="libpmi2.so")
    assert launcher == "srun" and {"--mpi=pmi2", "--distribution=arbitrary", "--nodelist=a,a,b"} <= set(options)
    assert "--mpi=pmix" in launch(INTEL, "slurm", (2, 1), I_MPI_PMI_LIBRARY="/usr/lib64/libpmix.so.2")[0]


def test_the_option_that_slurm_leaves_for_srun_does_not_reach_ssh(program):
    program("ldd", f"\tlibmpi.so => {INTEL} (0x1)\n")
    program("mpiexec", "Intel(R) MPI Library for Linux* OS, Version 2021.9\n")
    names = (b"HYDRA_LAUNCHER_EXTRA_ARGS", b"I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS")
    gang = [GangMember(host, host, 1, 1, (), (), "") for host in "ab"]
    env = {**os.environb, **dict.fromkeys(names, b"--external-launcher")}
    wrapper = MpiWrapper(Template(), gang, Allocation("ssh", (Host("a"), Host("b"))), pin=False)
    assert b"--external-launcher" not in wrapper(LaunchSpec([b"true"], env)).env.values()


def test_the_mpiexec_of_pbs_is_passed_over_and_the_users_options_are_given(program):
    program("mpiexec", "HYDRA build details:\n", folder="mpich")
    program("mpiexec", "pbs_version = 23.06.06\n", folder="pbs")
    program("solver")
    gang = [GangMember(host, host, 1, 1, (), (), "") for host in "ab"]
    env = {**os.environb, b"COVEY_MPI_OPTIONS": b"-genv A 'b c'"}
    wrapper = MpiWrapper(Template(), gang, Allocation("ssh", (Host("a"), Host("b"))), pin=False)
    argv = wrapper(LaunchSpec([b"solver"], env)).argv
    assert argv[:4] == [os.path.abspath(b"mpich/mpiexec"), b"-genv", b"A", b"b c"]


@pytest.mark.parametrize("script_starts", ["openmpi", "nothing", "mpich"])
def test_a_sites_script_gives_one_world_or_the_task_fails(workdir, script_starts):
    """The program has the MPICH of the virtual environment."""
    line = {
        "openmpi": 'exec mpiexec.openmpi --oversubscribe "$@"',
        "nothing": 'shift 2; "$@" & "$@" || exit; wait $!',
        "mpich": f'exec {Path(sys.executable).with_name("mpiexec")} "$@"',
    }[script_starts]
    Path("site-mpiexec").write_text(f'#!/bin/sh\ntest "$1" != --version || exit\n{line}\n')
    Path("site-mpiexec").chmod(0o755)
    words = ["run", "-j2", "--ranks=2", "--env=COVEY_MPIEXEC=./site-mpiexec", "--", sys.executable, "-c"]
    done = covey(*words, "from mpi4py import MPI", status=0 if script_starts == "mpich" else 1)
    assert ("MPI did not start" in done.stdout + done.stderr) == (script_starts != "mpich")


def test_a_launch_that_finds_the_network_full_is_tried_again_at_no_cost(program, monkeypatch):
    program("qstat")
    Path("nodes").write_text(os.uname().nodename)
    monkeypatch.setenv("PBS_JOBID", "1")
    monkeypatch.setenv("PBS_NODEFILE", "nodes")
    covey("run", "--shell", "mkdir once || exit 0; echo 'srun: error: Error configuring interconnect' >&2; exit 1")


def test_ranks_that_srun_could_not_start_fail_the_task_though_it_exits_with_0(program):
    program("launcher", err="srun: error: task 1 launch failed: Unspecified error\n")
    done = covey("run", "-j2", "--ranks=2", "--env=COVEY_MPIEXEC=launcher", "--", "true", status=1)
    assert "rank 1 could not be started" in done.stdout + done.stderr
