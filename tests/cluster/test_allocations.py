"""Programs that find themselves in a Slurm job."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from support import covey, status_of, tasks_of, write_script

EXAMPLES = Path(__file__).parents[2] / "examples"
OPEN_MPI = "MPI4PY_LIBMPI=libmpi.so.40"  # Debian's, in place of the environment's MPICH
WHOLE = ("-N4", "--exclusive", "--gres=gpu:2")


def run_in_job(cluster, source, *options):
    """What the script prints, as JSON."""
    write_script(source)
    return json.loads(cluster.sbatch("python script.py", *options))


@pytest.mark.parametrize("library", ["", OPEN_MPI], ids=["mpich", "openmpi"])
def test_the_demo_runs_unchanged_with_worlds_across_nodes(cluster, library):
    line = f"{library} python {EXAMPLES}/demo/helium.py --ranks 2 --hosts 2"
    printed = cluster.sbatch(line, "-N4").splitlines()
    assert {"world sizes: 2", "hosts: n1 n2 n3 n4", "they agree"} <= set(printed)
    cluster.await_nothing_left()


def test_the_lammps_sweep_runs_unchanged_with_open_mpi_across_nodes(cluster):
    shutil.copytree(EXAMPLES / "lammps", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("out", ".covey"))
    job = cluster.sbatch("covey run sweep.yaml && echo $SLURM_JOB_ID", "-N4").split()[-1]
    rows = list(csv.DictReader(Path("out/energies.csv").read_text().splitlines()))
    assert [row["ranks"] for row in rows] == ["2"] * 6 and len({row["total"] for row in rows}) == 6

    def steps():
        listed = cluster.run("sacct", "-nP", "-oJobID,NNodes", "-j", job).split()
        return sorted(line.partition("|")[2] for line in listed if line.partition(".")[2][:1].isdigit())

    cluster.until(lambda: steps() == ["2"] * 6 + ["4"])  # One step holds the whole tree, and none a serial task.


def test_uneven_nodes_their_gpus_and_the_time_left_are_found(cluster):
    source = """
        import json, os, covey
        look = lambda: [os.uname().nodename, os.getenv("CUDA_VISIBLE_DEVICES")]
        with covey.Ensemble(dir="run") as ens:
            wide = ens.options(cores=3, gpus=2).submit(look)
            unfit = [ens.options(cores=4).submit(look), ens.options(estimate="10m").submit(look)]
            brief = ens.options(estimate="1m", timeout="10m").submit(look)
            print(json.dumps([wide.result(), [str(future.exception()) for future in unfit], bool(brief.result())]))
    """
    parts = ("-t5", "-wn1", "-c1", ":", "-t5", "-wn2", "-c3", "--gres=gpu:2")
    wide, (cores, estimate), brief = run_in_job(cluster, source, *parts)
    assert wide == ["n2", "0,1"] and brief and "no node has more than 3" in cores
    assert "needs 0:10:00" in estimate
    assert sorted(node["host"] for node in status_of("run")["nodes"] if node["role"] == "launcher") == ["n1", "n2"]


def test_mpi_tasks_take_any_width_at_any_depth_beside_serial_ones(cluster):
    source = """
        import json, os, sys, covey
        def hosts():
            os.write(2, b"rank %d\\n" % covey.current().comm.rank)
            return covey.current().comm.allgather(os.uname().nodename)
        WORLD = "from mpi4py.MPI import *; print(*COMM_WORLD.gather(Get_processor_name()) or ())"
        with covey.Ensemble(dir="run", depth=2) as ens:
            serial = ens.map(abs, range(500))
            widest = ens.options(ranks=6).submit(hosts)
            by_nodes = ens.options(ranks=3, nodes=3).command([sys.executable, "-c", WORLD])
            hydra = ens.options(ranks=3, env={"COVEY_MPI": "mpiexec"}).command([sys.executable, "-c", WORLD])
            alone = ens.command([sys.executable, "-c", WORLD])
            inherited = ens.command("env | grep -E '^(PMI|SLURM_(STEP|PROCID|NTASKS))'; true")
            words = [future.result().stdout.split() for future in (by_nodes, hydra, alone, inherited)]
            with open("found", "w") as file:
                json.dump([sum(serial), widest.result()[0], *words], file)
    """
    write_script(source)
    printed = cluster.sbatch("COVEY_RESERVE=1 python script.py", "-N3", "--ntasks-per-node=3")
    total, widest, by_nodes, hydra, alone, inherited = json.loads(Path("found").read_text())
    assert sorted(printed.splitlines()) == [f"rank {rank}" for rank in range(6)]
    assert total == sum(range(500)) and sorted(widest) == ["n1", "n1", "n2", "n2", "n3", "n3"]
    assert sorted(by_nodes) == ["n1", "n2", "n3"] and len(hydra) == 3 and len(set(hydra)) == 2
    assert len(alone) == 1 and not inherited


def test_open_mpis_own_mpiexec_keeps_to_the_booked_hosts(cluster):
    look = "from mpi4py.MPI import *; h = COMM_WORLD.gather(Get_processor_name()); h and print(get_vendor()[0], *h)"
    line = f"{OPEN_MPI} COVEY_MPI=mpiexec covey run --dir run --ranks 3 -- python -c '{look}'"
    cluster.sbatch(line, "-N2", "--ntasks-per-node=2")
    assert covey("logs", "--dir", "run").stdout == "Open MPI n1 n1 n2\n"


def test_two_small_mpi_tasks_share_a_node_on_their_own_gpus(cluster):
    meet = "touch $COVEY_TASK_ID.on; until [ -e 1.on -a -e 2.on ]; do sleep 0.1; done; echo $CUDA_VISIBLE_DEVICES"
    Path("meet.sh").write_text(meet)
    cluster.sbatch("covey run --dir run --array 1-2 --ranks 2 --gpus 0.5 -- sh meet.sh", "-c4", "--gres=gpu:2")
    assert sorted(covey("logs", "--dir", "run", id).stdout.split() for id in (1, 2)) == [["0", "0"], ["1", "1"]]


def test_a_task_reserves_whole_nodes_and_calls_mpiexec_itself(cluster):
    lines = ("mpiexec -hosts $COVEY_HOSTS -n 2 hostname", "srun -N2 -n2 -w $COVEY_HOSTS hostname")
    Path("tasks").write_text("".join(f"echo $COVEY_HOSTS | tr , '\\n'; {line}\n" for line in lines))
    cluster.sbatch("covey run --dir run --nodes 2 tasks", *WHOLE)
    for id in (1, 2):
        hosts = covey("logs", "--dir", "run", id).stdout.split()
        assert len(set(hosts)) == 2 and sorted(hosts[:2]) == sorted(hosts[2:])


def test_a_launch_that_would_give_singletons_is_caught(cluster):
    Path("in.empty").write_text("")
    Path("hidden.py").write_text("import os; os.execvp('lmp', ['lmp', '-in', 'in.empty'])")
    source = """
        import json, covey
        with covey.Ensemble() as ens:
            view = ens.options(ranks=2)
            known = view.options(env={"COVEY_MPI": "srun:pmix"}).command(["python", "-c", "from mpi4py import MPI"])
            hidden = view.command(["env", "python", "hidden.py"])
            print(json.dumps([str(future.exception()) for future in (known, hidden)]))
    """
    known, hidden = run_in_job(cluster, source, "-N2")
    assert "a world of its own" in known and "the launcher is from another MPI" in hidden


def test_a_killed_and_a_cut_node_fail_only_their_own_tasks(cluster, monkeypatch):
    monkeypatch.setenv("COVEY_LOST_AFTER", "8")
    task = "hostname >> {i}.on; until [ -e gate ]; do sleep 0.1; done"
    Path("job").write_text(f"#!/bin/sh\ncovey run --dir run --array 1-8 --shell '{task}'; echo $? > status\n")
    cluster.run("sbatch", "-N4", "--no-kill", "-oout", "job")
    cluster.until(lambda: len(list(Path().glob("*.on"))) == 4)
    cluster.kill("n3")
    cluster.cut("n4")
    cluster.until(lambda: status_of("run")["tasks"]["running"] == 2)
    Path("gate").touch()
    cluster.until(lambda: Path("status").exists())
    assert status_of("run")["tasks"]["done"] == 8, Path("out").read_text()
    starts = [path.read_text().split() for path in Path().glob("*.on")]
    assert sorted(hosts[0] for hosts in starts if len(hosts) > 1) == ["n3", "n4"]
    assert {task["node"] for task in tasks_of("run")} == {"n1", "n2"}
    cluster.up()
    cluster.heal("n4")
    cluster.await_nothing_left()
