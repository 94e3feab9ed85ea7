import os
import socket
import subprocess
import sys
from pathlib import Path

from support import COVEY, covey, run_script, status_of

from covey import Ensemble


def test_functions_modules_output_and_large_values_travel_without_a_shared_file_system(cluster, unshared):
    Path("lab").mkdir()
    Path("lab/__init__.py").write_text("")
    Path("lab/units.py").write_text("def double(data):\n    return data * 2\n")
    output = run_script("""
        import os, covey
        from lab.units import double

        def look(here):
            print("hello from afar")
            return os.uname().nodename, os.path.exists(here)

        def nest():
            covey.connect()

        with covey.Ensemble(dir="run", pilots=["ssh:hosts=n1:1,n2:1,setup=export TMPDIR=/run/scratch"]) as ens:
            whole = ens.options(nodes=2).command("echo $COVEY_HOSTS").result().stdout
            host, sees = ens.submit(look, os.getcwd()).result()
            data = os.urandom(5 << 20)
            twice = ens.submit(double, data)
            long = ens.command("seq 100000")
            sizes = ens.submit(lambda value, result: (len(value), len(result.stdout.split())), twice, long)
            assert twice.result() == data * 2 and long.result().stdout.endswith("99999\\n100000\\n")
            print(sorted(whole.strip().split(",")), host in ("n1", "n2"), sees, sizes.result())
            print(ens.submit(nest).exception())
    """)
    hello, facts, refusal = output.splitlines()
    assert hello == "hello from afar" and facts == f"['n1', 'n2'] True False {10 << 20, 100000}"
    assert "does not share the run directory" in refusal
    assert covey("logs", "--dir", "run", 2).stdout == "hello from afar\n"
    cluster.await_nothing_left()
    assert cluster.on("n1", "sh", "-c", "ls -d /run/scratch/covey-*/depot 2>/dev/null; true") == ""


def test_a_task_on_another_host_has_the_script_and_its_log_but_not_its_queue(cluster, unshared):
    output = run_script("""
        import covey, logging, multiprocessing, pickle, sys
        logging.basicConfig(stream=sys.stdout, level=logging.INFO, format="logged %(message)s")
        queue = multiprocessing.Queue()

        class State:
            step = 3

        def load(data):
            logging.info("afar")
            return pickle.loads(data)

        with covey.Ensemble(dir="run", pilots=["ssh:hosts=n1:1"]) as ens:
            state = ens.submit(load, pickle.dumps(State())).result()
            error = ens.submit(lambda: queue.put(1)).exception()
        print(type(state) is State, error, sep="\\n")
    """)
    logged, is_same_class, refusal = output.splitlines()
    assert (logged, is_same_class) == ("logged afar", "True")
    assert "a multiprocessing Queue works only on" in refusal and "this task runs on n1" in refusal
    cluster.await_nothing_left()


def test_a_host_file_gives_a_tree_whose_managers_start_their_own_children(cluster, monkeypatch):
    Path("hosts").write_text("# mine\r\nn1 slots=1\r\nn2:1\r\nn3 slots=1\r\nn4 slots=1\r\n")
    monkeypatch.setenv("COVEY_HOSTFILE", "hosts")
    with Ensemble(dir="run", depth=2) as ens:
        hosts = ens.options(nodes=4).command("echo $COVEY_HOSTS").result().stdout
        assert sorted(hosts.strip().split(",")) == list(cluster.nodes)
        assert "ssh" in cluster.on("n3", "ps", "-eo", "comm=").split()
        managers = [node["host"] for node in status_of("run")["nodes"] if node["role"] == "manager"]
        assert sorted(managers) == ["n1", "n3"]
    cluster.await_nothing_left()


def test_a_killed_owner_leaves_nothing_on_any_host(cluster):
    pilots = ["--pilot", "ssh:hosts=n1:1,n2:1", "--pilot", "slurm:cores=1,extra=-wn3"]
    with subprocess.Popen([*COVEY, "run", *pilots, "--array", "1-3", "--shell", "touch {i}.on; sleep 600"]) as owner:
        cluster.until(lambda: len(list(Path().glob("*.on"))) == 3)
        owner.kill()
    cluster.await_nothing_left()


def test_the_first_address_is_unreachable_and_a_later_one_works(cluster):
    cluster.run("ip", "link", "add", "ib0", "up", "type", "bridge")
    try:
        cluster.run("ip", "address", "add", "10.43.0.1/24", "dev", "ib0")
        with Ensemble(dir="run", pilots=["ssh:hosts=n1"]) as ens:
            assert ens.submit(socket.gethostname).result() == "n1"
        assert '"address":"10.43.0.1:' in Path("run/nodes/root.1").read_text()
    finally:
        cluster.run("ip", "link", "delete", "ib0")


def test_another_python_is_refused_before_any_task_runs(cluster):
    Path("older").write_text(
        f'#!/bin/sh\nshift 2; code=$1; shift; exec {sys.executable} -c "import sys; sys.version_info = 3, 7; $code"\n'
    )
    os.chmod("older", 0o755)
    said = covey("run", "--pilot", f"ssh:hosts=n1,python={os.getcwd()}/older", "--", "touch", "ran", status=1).stderr
    assert "the run has Python {}.{}".format(*sys.version_info) in said and "on n1 is Python 3.7" in said
    assert not os.path.exists("ran")
