"""Pilots with `ship`, `via` and `ports`. One small environment, which is packed once, serves all of them."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from small_environment import make_environment
from support import write_script

import covey

_REPOSITORY = Path(__file__).parents[2]
_COPIES = "/run/scratch/covey-env-0"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The driver's own folder, with its environment and its cache."""
    folder = tmp_path_factory.mktemp("home")
    make_environment(folder, "numpy", "mpi4py", "mpich")
    yield folder
    shutil.rmtree(folder)
    for host in ("head", "n1", "n2", "n3") if os.path.isdir("/run/testbed") else ():
        subprocess.run(["ssh", host, "rm", "-rf", _COPIES], check=True)


@pytest.fixture
def python(cluster, home, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(home / "cache"))
    monkeypatch.setenv("COVEY_SHIP_DIR", "/run/scratch")
    monkeypatch.setenv("PATH", f"{home}/venv/bin:/usr/sbin:/usr/bin:/sbin:/bin")
    return str(home / "venv/bin" / os.path.basename(sys.executable))


@contextmanager
def _hidden(cluster, hosts, folders):
    """Let these hosts find nothing in these folders."""
    for host in hosts:
        cluster.on(host, "sh", "-ec", 'for folder; do mount -t tmpfs none "$folder"; done', "sh", *folders)
    try:
        yield
    finally:
        for host in hosts:
            cluster.on(host, "umount", "--lazy", *reversed(folders))


def _run(cluster, python, source):
    return cluster.run(python, write_script(source)[1]).splitlines()


def test_ssh_hosts_with_no_python_and_no_view_of_the_driver_run_numpy(cluster, python, home, unshared):
    of_driver = [home, sys.prefix, _REPOSITORY / "src", os.path.dirname(os.__file__)]
    with _hidden(cluster, ["n1", "n2"], of_driver):
        assert cluster.on("n1", "sh", "-c", f"{os.path.realpath(python)} -c '' 2>/dev/null || echo broken")
        eigenvalues, hosts, tool, by_path = _run(
            cluster,
            python,
            """
            import covey, numpy, os, sys

            with covey.Ensemble(dir="run", pilots=["ssh:hosts=n1:1,n2:1,ship=true"]) as ens:
                print(ens.submit(numpy.linalg.eigvalsh, numpy.array([[2, 1], [1, 2]])).result())
                ranks = ens.options(ranks=2, mpi="none").submit(lambda: (os.uname().nodename, int(numpy.sum([1, 2]))))
                print(sorted(ranks.result()))
                print(ens.command("lab-tool").result().stdout, end="")
                print(ens.command([sys.executable, "-c", "import lab; print(lab.__file__)"]).result().stdout, end="")
            """,
        )
    assert (eigenvalues, hosts) == ("[1. 3.]", "[('n1', 3), ('n2', 3)]")
    [digest] = cluster.on("n2", "ls", _COPIES).split()
    copy = f"{_COPIES}/{digest}{home}"
    assert tool == f"{copy}/venv {copy}/project/lab/__init__.py" and by_path == tool.split()[1]


@pytest.mark.parametrize("ship", [True, False])
def test_tasks_on_slurm_nodes_touch_the_shared_environment_only_without_ship(cluster, python, home, ship):
    """Each node's launcher is traced from before it has started any worker."""
    [lines] = _run(
        cluster,
        python,
        f"""
        import covey, json, numpy, os, subprocess, time
        from covey.store.run_directory import RunDir

        def work():
            import lab, sqlite3, ssl
            return os.uname().nodename, float(numpy.linalg.norm([3, 4]))

        def launchers():
            return [node for node in RunDir("run").nodes() if node.role == "launcher" and node.state == "up"]

        pilot = covey.Pilot("slurm", nodes=2, cores=1, min=1, ship={ship}, ports="50000-50019", extra="-wn[2-3]")
        with covey.Ensemble(dir="run", pilots=[pilot]) as ens:
            while len(launchers()) < 2:
                assert all(each["state"] != "failed" for each in ens.pilots()), ens.pilots()
                time.sleep(0.05)
            for node in launchers():
                trace = f"strace -fy -e %file,%desc -o {home}/{{node.host}}.trace -p {{node.pid}}"
                tracer = subprocess.Popen(["ssh", node.host, trace], stderr=subprocess.PIPE)
                assert b"attached" in tracer.stderr.readline()
            results = [*ens.options(ranks=2, mpi="none").submit(work).result(), ens.submit(work).result()]
            ens.command("lab-tool").result()
            listening = subprocess.getoutput("ss -Hltnp; ssh n2 ss -Hltnp; ssh n3 ss -Hltnp")
            print(json.dumps([results, listening]))
        """,
    )
    results, listening = json.loads(lines)
    assert sorted(results[:2]) == [["n2", 5.0], ["n3", 5.0]]
    ports = re.findall(r'0\.0\.0\.0:(\d+) .*"python', listening)
    assert len(ports) >= 5 and all(50000 <= int(port) <= 50019 for port in ports)

    cluster.until(lambda: not cluster.jobs())
    calls = [line for host in ("n2", "n3") for line in (home / f"{host}.trace").read_text().splitlines()]
    shared = [
        home,
        sys.prefix,
        Path(covey.__file__).parent,
        os.path.dirname(os.__file__),
        f"{sys.base_prefix}/lib/libpy",
    ]
    to_shared = [
        call for call in calls if re.search(f'["<]({"|".join(re.escape(str(each)) for each in shared)})', call)
    ]
    print(f"ship={ship}: {len(to_shared)} of {len(calls)} calls")
    assert any("numpy/linalg" in call for call in calls)
    assert to_shared == [] if ship else len(to_shared) > 1000


@pytest.fixture
def on_laptop(cluster, python, home):
    """Runs Python on a host whose files the cluster cannot see, and which has no network but SSH to the head node."""
    (home / "bin").mkdir(exist_ok=True)
    proxy = "ProxyCommand=nsenter --net=/proc/1/ns/net /usr/bin/ssh -W head:22 head"
    (home / "bin/ssh").write_text(f"#!/bin/sh\nexec /usr/bin/ssh -o '{proxy}' \"$@\"\n")
    (home / "bin/ssh").chmod(0o755)
    shell = f'ip link set lo up; cd "$(mktemp -d -p {home})"; PATH={home}/bin:$PATH; exec "$@"'
    with _hidden(cluster, ["head", "n1", "n2"], [home]):
        yield lambda *words: cluster.on("n4", "unshare", "--net", "sh", "-ec", shell, "sh", python, *words)
    cluster.until(lambda: not cluster.jobs())
    assert not os.listdir("/run/testbed/log/cache/covey/via")


_VIA = "slurm:via=head,ship=true,nodes=2,cores=1,ports=51000-51019,extra=-wn[1-2]"


def test_the_demo_runs_from_a_laptop_that_has_only_ssh_to_the_head_node(on_laptop):
    demo = _REPOSITORY / "examples/demo/helium.py"
    said = on_laptop("-m", "covey", "run", demo, "--pilot", _VIA, "--", "--hosts", "2").splitlines()
    assert {"world sizes: 2", "hosts: n1 n2", "they agree"} <= set(said)


def test_the_doctor_tries_all_three_keys(on_laptop):
    said = on_laptop("-m", "covey", "doctor", "--pilot", _VIA)
    assert re.search(rf"ok +ship +the nodes run from {_COPIES}/", said)
    assert re.search(r"ok +ports +n1 reaches port 510[01]\d of n2", said)
    assert re.search(r"ok +via +this host, through head, reaches port 510[01]\d of n2", said)


def test_pilots_behind_a_login_node_keep_their_tasks_when_the_root_is_killed(on_laptop):
    task = f"cd {os.getcwd()}; echo started >> starts; until [ -e gate ]; do sleep 0.1; done"
    on_laptop(
        "-c",
        f"""if True:
        import os, signal, subprocess, sys, time
        from covey.store.run_directory import RunDir

        covey = [sys.executable, "-m", "covey"]
        subprocess.run([*covey, "run", "--detach", "--dir=run", "--pilot={_VIA}", "--shell", {task!r}], check=True)
        while not os.path.exists("{os.getcwd()}/starts"):
            time.sleep(0.05)
        os.kill(RunDir("run").live_root()[1].process.pid, signal.SIGKILL)
        while RunDir("run").live_root()[1]:
            time.sleep(0.05)
        open("{os.getcwd()}/gate", "x").close()
        subprocess.run([*covey, "resume", "--dir=run"], check=True)
        """,
    )
    assert Path("starts").read_text() == "started\n"


def test_a_laptop_reaches_actors_and_values_and_outlives_a_broken_connection(on_laptop):
    said = on_laptop(
        "-c",
        f"""if True:
        import covey, numpy, os, signal, subprocess, sys, time

        class Host:
            def name(self):
                return os.uname().nodename

        def wait(gate):
            open(gate + ".started", "x").close()
            while not os.path.exists(gate):
                time.sleep(0.05)
            return "once"

        with covey.Ensemble(dir="run", pilots=[{_VIA!r}]) as ens:
            print(ens.submit(numpy.sum, ens.put(numpy.ones(1 << 20))).result())
            print(ens.options(keep=False).submit(numpy.ones, 1 << 20).result().sum())
            print(ens.actor(Host).name().result() in ("n1", "n2"))
            print({{row.split()[3].split(":")[0] for row in subprocess.getoutput("ss -Hltn").splitlines()}})
            print(subprocess.getoutput(sys.executable + " -m covey shell --dir run n2 -- uname -n 2>/dev/null"))

            waiting = ens.submit(wait, {os.getcwd() + "/gate"!r})
            while not os.path.exists({os.getcwd() + "/gate.started"!r}):
                time.sleep(0.05)
            [tunnel] = subprocess.getoutput("pgrep --ns $$ --nslist net -f '^/usr/bin/ssh.*login_node'").split()
            os.kill(int(tunnel), signal.SIGKILL)
            open({os.getcwd() + "/gate"!r}, "x").close()
            print(waiting.result(), len(ens.pilots()))
        """,
    )
    assert said.splitlines() == ["1048576.0", "1048576.0", "True", "{'127.0.0.1'}", "n2", "once 1"]
