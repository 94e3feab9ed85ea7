"""A script's world where it meets what a pool lacks: other ways of executing, `put`, resuming and other programs."""

import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import covey as cli
from support import run_script, write_script

import covey

WORLD = """
    import covey, logging, os, pickle, sys, warnings
    from dataclasses import dataclass
    from random import random, seed

    logging.basicConfig(filename="tasks.log", level=logging.INFO, format="%(name)s %(message)s")
    warnings.simplefilter("error", UserWarning)
    sys.setrecursionlimit(4321)
    UNIT = "m"

    @dataclass
    class Length:
        made = 0
        amount: int

        def __post_init__(self):
            Length.made += 1

        def show(self):
            return f"{self.amount} {UNIT}"

    async def look(way, length):
        logging.getLogger("job").info("from %s", way)
        seed(11)
        try:
            warnings.warn("noise")
        except UserWarning:
            copy = pickle.loads(pickle.dumps(length))
            return [copy.show(), type(copy) is Length, sys.getrecursionlimit(), round(random(), 3)]

    EXPECTED = ["3 m", True, 4321, 0.452]
"""


def test_every_way_of_executing_has_the_script_its_settings_and_its_log(workdir):
    script = """
    class Looker:
        async def look(self, length):
            return await look("actor", length)

    open("in", "w").close()
    with covey.Ensemble(2, dir="run", pilots=["local:nodes=2,cores=1,site=far"]) as ens:
        ways = {
            "thread": {"executor": "thread"},
            "node": {"site": "far"},
            "files": {"inputs": ["in"]},
            "replicas": {"replicas": 2, "quorum": 2},
        }
        for way, options in ways.items():
            assert ens.options(**options).submit(look, way, Length(3)).result() == EXPECTED, way
        assert ens.options(ranks=2).submit(look, "mpi", Length(3)).result() == [EXPECTED] * 2
        assert ens.submit(look, "put", ens.put(Length(3))).result() == EXPECTED
        assert ens.submit(look, "input", ens.options(keep=False).submit(Length, 3)).result() == EXPECTED
        assert ens.actor(Looker).look(Length(3)).result() == EXPECTED
        made = Length.made
        assert type(ens.submit(Length, 1).result()) is Length and Length.made == made
    """
    run_script(WORLD + script)
    ways = {"thread", "node", "files", "replicas", "mpi", "put", "input", "actor"}
    assert set(Path("tasks.log").read_text().splitlines()) == {f"job from {way}" for way in ways}
    logs = cli("logs", "--dir", "run", 1)
    assert "from thread" in logs.stdout + logs.stderr


def test_a_volunteer_gets_the_settings_and_nothing_that_its_task_does_not_use(workdir):
    script = """
    import subprocess
    SECRET = "hunter" + "2"

    def log_in():
        return SECRET

    sys.argv.append("--token=abc")
    with covey.Ensemble(1, dir="run") as ens:
        ticket = [sys.executable, "-m", "covey", "ticket", "--dir", "run", "--address", "127.0.0.1"]
        with open("ticket", "w") as file:
            subprocess.run(ticket, stdout=file, check=True)
        os.mkdir("home")
        volunteer = subprocess.Popen([sys.executable, "-m", "covey", "join", "-j1", "../ticket"], cwd="home")
        far = ens.options(site="volunteer")
        assert far.submit(look, "volunteer", Length(3)).result() == EXPECTED
        print(far.submit(eval, "__import__('sys').argv[1:], hasattr(__import__('__main__'), 'SECRET')").result())
    volunteer.terminate()
    volunteer.wait()
    """
    assert run_script(WORLD + script) == "([], False)\n"
    assert Path("tasks.log").read_text() == "job from volunteer\n"


def test_results_of_an_earlier_driver_are_of_the_classes_of_the_resumed_one(workdir):
    script = """
    def make(amount):
        with open("calls", "a") as file:
            file.write("x")
        return Length(amount)

    with covey.Ensemble(1, dir="run", resume=True) as ens:
        future = ens.submit(make, 3)
        length = future.result()
        print(type(length) is Length, Length.made, ens.submit(look, sys.argv[1], future).result() == EXPECTED)
    """
    argv = write_script(WORLD + script)
    for start in ("first", "second"):
        done = subprocess.run([*argv, start], capture_output=True, text=True)
        assert done.stdout == "True 0 True\n", done.stderr
    assert Path("calls").read_text() == "x"


def test_a_task_that_outlives_its_program_keeps_the_script_and_names_the_queue_that_it_has_lost(workdir):
    script = """
    import multiprocessing
    ens = covey.connect("run")
    gate = ens.command("while [ ! -e gate ]; do sleep 0.02; done")
    later = ens.options(after=[gate])
    queue = multiprocessing.Queue()
    print(later.submit(look, "later", Length(3)).id, later.submit(lambda: queue.put(1)).id, flush=True)
    os._exit(0)
    """
    cli("start", "--dir", "run", "-j", 1)
    looked, lost = map(int, run_script(WORLD + script).split())
    Path("gate").touch()
    with covey.connect("run") as ens:
        assert ens.future(looked).result() == ["3 m", True, 4321, 0.452]
        assert "multiprocessing" in str(ens.future(lost).exception())
    cli("stop", "--dir", "run")


def test_nothing_of_one_program_reaches_the_tasks_of_the_next(workdir):
    program = """
        import covey, os, signal, sys

        def spoil():
            found = os.environ.get("LEAK"), os.umask(0o777), signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            os.environ["LEAK"] = "1"
            print(found[0], found[1] == 0o777, found[2] == signal.SIG_IGN)
            sys.stdout = open(os.devnull, "w")

        with covey.connect("run") as ens:
            ens.submit(spoil).result()
    """
    cli("start", "--dir", "run", "-j", 1)
    assert [run_script(program), run_script(program)] == ["None False False\n"] * 2
    cli("stop", "--dir", "run")


@pytest.mark.parametrize("executor", ["process", "thread"])
def test_each_task_of_a_batch_starts_in_its_directory_with_working_streams(ens, workdir, executor):
    def spoil(_):
        found = os.getcwd(), sys.stdout.closed, isinstance(sys.stdout, io.StringIO), signal.alarm(0)
        os.chdir("/")
        sys.stdout.close()
        sys.stdout = io.StringIO()
        signal.alarm(1000 if executor == "process" else 0)
        return found

    assert set(ens.options(executor=executor).map(spoil, range(500))) == {(str(workdir), False, False, 0)}
