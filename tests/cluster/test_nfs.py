"""Runs whose directory has the cache times of a default NFS mount, which are too long to pass by luck."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import COVEY, covey, tasks_of

from covey import Ensemble, results
from covey.store.journal import JournalReader
from covey.store.run_directory import RunDir

PILOT = "slurm:nodes=2,cores=1"
NUMBERS = "".join(f"{number}\n" for number in range(1, 10_001))


@pytest.fixture
def shared_folder():
    return "/run/nfs"


def test_what_a_node_has_reported_can_be_read_at_once_on_other_hosts(cluster):
    with Ensemble(dir="run", pilots=[PILOT]) as ens:
        for _ in range(3):  # By the second time, every cache holds something old.
            printing = ens.command("seq 10000")
            assert printing.result().stdout == NUMBERS == covey("logs", "--dir=run", printing.id).stdout

            large = ens.submit(os.urandom, 1 << 20)
            assert large.result() == results("run")[large.id].result()
            assert cluster.on("n4", *COVEY, "logs", "--dir", ens.dir, str(printing.id)) == NUMBERS

            first = ens.command("seq 10000")
            takers = [ens.submit(lambda result: result.stdout, first) for _ in range(4)]
            assert {taker.result() for taker in takers} == {NUMBERS}


WRITER = """
import sys, time
from covey.model.journal_records import Clock
from covey.store.journal import JournalWriter
writer = JournalWriter(sys.argv[1])
for number in range(1000):
    writer.append(Clock(number))
    writer.flush()
    writer.show()
    time.sleep(0.002)
"""


def test_threads_that_follow_one_growing_file_each_read_all_of_it(cluster):
    def follow(_):
        reader, count = JournalReader(os.path.abspath("n1.1")), 0
        while count < 1000 and not (writing.done() and writing.exception()):
            count += len(list(reader.advance()))
            size = reader.size()
            assert len(RunDir(os.getcwd()).read("n1.1", 0, size)) == size
        return count

    with ThreadPoolExecutor(4) as threads:
        writing = threads.submit(cluster.on, "n1", sys.executable, "-c", WRITER, os.path.abspath("n1.1"))
        cluster.until(lambda: os.path.exists("n1.1") or (writing.done() and writing.result()))
        assert list(threads.map(follow, range(3))) == [1000] * 3


def test_a_file_that_was_missing_or_has_changed_is_seen_as_it_is(cluster):
    def copy(ens):
        options = ens.options(inputs=["input"], outputs=["output"], cache=True)
        return options.command("sh -c 'tail -c 3 input > output; date +%N'").result().stdout

    Path("input").write_bytes(bytes(2 << 20) + b"old")
    with Ensemble(pilots=["slurm:cores=1"]) as ens:
        first = copy(ens)
        assert copy(ens) == first and Path("output").read_text() == "old"
        cluster.on("n4", "sh", "-c", f"printf new >> {os.path.abspath('input')}")
        assert copy(ens) != first and Path("output").read_text() == "new"
        os.unlink("output")
        copy(ens)
        assert Path("output").read_text() == "new"
        printed = ens.command("seq 10000").result()
    assert printed.stdout == NUMBERS and not list(Path(".covey").glob("run-*"))  # An open journal keeps no folder.


def test_a_login_node_follows_a_root_on_another_host(cluster):
    script = "echo first; while ! ls | grep -qx go; do sleep 0.1; done; echo last"
    covey("run", "--dir=run", "--batch=slurm:cores=1,walltime=10m", "--", "sh", "-c", script)
    with subprocess.Popen([*COVEY, "logs", "-f", "--dir=run"], stdout=subprocess.PIPE, text=True) as following:
        assert following.stdout.readline() == "first\n"
        covey("submit", "--dir=run", "--after=1", "--", "true")
        assert len(covey("tasks", "--dir=run", "--json").stdout.splitlines()) == 2
        Path("go").touch()
        assert following.stdout.read() == "last\n"
    assert "2 of 2 done" in covey("wait", "--dir=run").stderr


@pytest.mark.parametrize("where", ["--pilot", "--batch"])
def test_a_glob_finds_what_a_step_has_just_written_on_another_host(cluster, where):
    Path("flow.yaml").write_text("""
    tasks:
      look: {run: "! test -e parts && touch looked-{n}", sweep: {n: 1-2}, nodes: 1, outputs: "looked-{n}"}
      split: {run: "mkdir parts; echo 1 > parts/a; echo 2 > parts/b", after: look}
      copy: {glob: "parts/{name}", after: split, run: "cp {inputs} {outputs}", outputs: "copies/{name}"}
      join: {gather: copy, run: "cat {inputs} > {outputs}", outputs: all}
    """)
    covey("run", "flow.yaml", "--dir=run", f"{where}={PILOT},walltime=10m")
    covey("wait", "--dir=run")
    assert [task["state"] for task in tasks_of("run")] == ["done"] * 7
    cluster.until(Path("all").exists)
    assert Path("all").read_text() == "1\n2\n"
