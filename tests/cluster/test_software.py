"""Tasks with their own software on real nodes, and what a pilot's `setup` and `python` give to its tasks."""

import os
import resource
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from software import SITE_PACKAGES, apptainer_setup, image, make_module, make_venv, require

import covey

WORLD = """
import os, socket
from mpi4py import MPI
own = socket.gethostname(), os.environ["PLACE"], os.environ["CUDA_VISIBLE_DEVICES"], bytes(100_000)
seen = MPI.COMM_WORLD.gather(own)
if seen:
    print(*sorted(" ".join(each[:3]) for each in seen), sep=",")
"""

OPEN_MPI_WORLD = """
extern char ompi_mpi_comm_world;
int MPI_Init(void *, void *), MPI_Comm_size(void *, int *), MPI_Finalize(void), printf(const char *, ...);
int size;
int main(void) { MPI_Init(0, 0); MPI_Comm_size(&ompi_mpi_comm_world, &size); printf("%d\\n", size); MPI_Finalize(); }
"""


def _image_for_open_mpi():
    """Compile `world`, and return an empty image in which that runs once the host's /usr and /etc are mounted."""
    subprocess.run(["gcc", "-xc", "-", "-oworld", "-l:libmpi.so.40"], input=OPEN_MPI_WORLD, text=True, check=True)
    for name in ("usr", "etc"):
        Path("empty", name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        Path("empty", name).symlink_to(f"usr/{name}")
    return "empty"


def test_one_run_mixes_virtual_environments_a_module_conda_and_a_container(cluster, monkeypatch):
    def flavour():
        from importlib.util import find_spec

        import flavour

        return flavour.VERSION, bool(find_spec("numpy"))

    def hosts_of_world():
        return covey.current().comm.allgather(socket.gethostname()), os.environ["PLACE"]

    require("micromamba")
    monkeypatch.setenv("MAMBA_OFFLINE", "true")  # The test bed has no route out. Installing Apptainer has cached zstd.
    Path("env.yml").write_text("channels: [conda-forge, nodefaults]\ndependencies: [zstd]\n")
    Path("world.py").write_text(WORLD)
    use = make_module("modules", "solver", "SOLVER", "loaded")
    with covey.Ensemble(pilots=["slurm:nodes=2,cores=2,gpus=2,walltime=5m"]) as ens:
        in_image = ens.options(container=image(), setup=apptainer_setup())
        flavours = [ens.options(python=make_venv(name, name)).submit(flavour) for name in "12"]
        flavours.append(in_image.submit(flavour))
        module = ens.options(setup=[use, "module load solver"]).command("printenv SOLVER")
        conda = ens.options(conda="env.yml", inputs=["world.py"], outputs=["w.zst"])
        on_both_nodes = [ens.options(conda="env.yml", nodes=1).command("printenv CONDA_PREFIX") for _ in range(2)]
        step = conda.command("command -v zstd; zstd -q world.py -o w.zst")
        assert [each.result() for each in flavours] == [("1", False), ("2", False), ("3", False)]
        assert module.result().stdout == "loaded\n"
        [prefix] = {each.result().stdout.strip() for each in on_both_nodes}
        assert step.result().stdout == f"{prefix}/bin/zstd\n" and prefix.startswith(f"{os.getcwd()}/.covey/software/")

        printed = in_image.options(ranks=4, gpus=1).command("python3 world.py").result().stdout
        first, second = sorted({each.split()[0] for each in printed.split(",")})
        assert printed.strip().split(",") == [f"{host} image {gpu}" for host in (first, second) for gpu in "01"]
        for hosts, place in in_image.options(ranks=2, nodes=2).submit(hosts_of_world).result():
            assert (sorted(hosts), place) == ([first, second], "image")
        with_system = [*apptainer_setup(), "export APPTAINER_BIND=/usr,/etc"]
        open_mpi = ens.options(container=_image_for_open_mpi(), setup=with_system, ranks=2, nodes=2)
        assert open_mpi.command("./world").result().stdout == "2\n2\n"
    cluster.await_nothing_left()


@pytest.mark.parametrize("pilot", ["slurm:nodes=2,cores=1,walltime=5m", "ssh:hosts=n[1-2],cores=1"])
def test_every_node_has_the_pilots_limits_and_runs_a_tasks_setup_once(cluster, pilot):
    def limits():
        umask = os.umask(0)
        os.umask(umask)
        return socket.gethostname(), resource.getrlimit(resource.RLIMIT_STACK)[0] >> 10, umask

    with covey.Ensemble(pilots=[f"{pilot},setup=ulimit -s 5000,setup=umask 27"]) as ens:
        # A second run of these lines on a host would fail.
        own = ens.options(setup="mkdir ran-$(hostname); ulimit -s 4000; umask 77")
        printed = own.options(ranks=2).command("echo $(ulimit -s) $(umask)").result().stdout
        assert printed == "4000 0077\n" * 2
        assert len(list(Path().glob("ran-*"))) == 2
        meet = "touch at-$COVEY_NODE-{0}; until [ $(ls at-*-{0} | wc -l) = 2 ]; do sleep 0.1; done; "
        for view, expected in (ens, "5000 0027\n"), (own, "4000 0077\n"):
            pair = [view.command(meet.format(expected[0]) + "echo $(ulimit -s) $(umask)") for _ in range(2)]
            assert [each.result().stdout for each in pair] == [expected] * 2
        assert ens.submit(limits).result()[1:] == (5000, 0o27)


def _python_with_covey(name, version):
    """Return the interpreter of an environment that has `flavour`, and after that all that this one has."""
    prefix = make_venv(name, version)
    (prefix / SITE_PACKAGES / "rest.pth").write_text(
        f"import site; site.addsitedir({sys.prefix + '/' + SITE_PACKAGES!r})\n"
    )
    return prefix / "bin/python"


def test_a_pilots_python_has_its_own_packages(cluster, monkeypatch):
    def version():
        import flavour

        return flavour.VERSION

    monkeypatch.syspath_prepend(make_venv("drivers", "1") / SITE_PACKAGES)
    with covey.Ensemble(pilots=[covey.Pilot("ssh", hosts="n1", python=_python_with_covey("pilots", "2"))]) as ens:
        assert ens.submit(version).result() == "2"


def test_a_node_with_another_python_runs_commands_and_is_given_no_function(cluster):
    python = _python_with_covey("newer", "2")
    claim = "import covey.system.processes as p; p.PYTHON = '3.99'\n"
    (python.parents[1] / SITE_PACKAGES / "version.pth").write_text(claim)
    subprocess.run([python, "-c", "import covey.system.processes as p; assert p.PYTHON == '3.99'"], check=True)
    with covey.Ensemble(pilots=[f"ssh:hosts=n1,site=newer,python={python}", "ssh:hosts=n2,cores=1"]) as ens:
        assert ens.options(site="newer").command("hostname").result().stdout == "n1\n"
        assert "another version of Python" in str(ens.options(site="newer").submit(abs, 1).exception())
        assert {each.result() for each in [ens.submit(socket.gethostname) for _ in range(20)]} == {"n2"}
