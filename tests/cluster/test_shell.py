"""`covey shell` on a pilot's node, and what its running tasks show."""

import os
import pty
import subprocess
from pathlib import Path

import pytest
from support import COVEY, covey, tasks_of


def type_into_shell(target, line):
    """What a shell on a real terminal prints for this line."""
    ours, theirs = pty.openpty()
    words = ["setsid", "--ctty", "--wait", *COVEY, "shell", target, "--dir", "run"]
    with subprocess.Popen(words, stdin=theirs, stdout=theirs, stderr=theirs, env=os.environ | {"SHELL": "/bin/sh"}):
        os.close(theirs)
        printed = b""
        while not printed.endswith((b"$ ", b"# ")):
            printed += os.read(ours, 4096)
        os.write(ours, f"{line}; exit\n".encode())
        with pytest.raises(OSError):  # This is how a terminal ends.
            while True:
                printed += os.read(ours, 4096)
    os.close(ours)
    return printed.decode()


def test_a_shell_enters_the_slurm_job_of_a_running_task(cluster):
    Path("sub").mkdir()
    covey("start", "--dir", "run", "--pilot", "slurm:nodes=2,walltime=10m,setup=export TOOL=loaded")
    covey(
        "submit", "--dir", "run", "--array", "1-2", "--nodes", 1, "--cwd", "sub", "--env", "A={i}", "--", "sleep", 600
    )
    cluster.until(lambda: all(row["memory"] for row in tasks_of("run")))
    [job], rows = cluster.jobs(), tasks_of("run")
    assert len({row["host"] for row in rows} & set(cluster.nodes)) == 2
    for row in rows:
        line = "test -t 0 && echo = $(hostname) ${PWD##*/} $A $TOOL $SLURM_JOB_ID"
        assert f"= {row['host']} sub {row['id']} loaded {job}" in type_into_shell(str(row["id"]), line)
    assert covey("shell", row["host"], "--dir", "run", "--", "hostname").stdout == f"{row['host']}\n"

    covey("cancel", "--dir", "run", 1)
    covey("submit", "--dir", "run", "--shell", "echo $(hostname) $TOOL; false")
    covey("wait", "--dir", "run", 3, status=1)
    again = covey("shell", 3, "--dir", "run", "--", "covey", "debug", 3, status=1)
    assert again.stdout == covey("logs", 3, "--dir", "run").stdout == f"{rows[0]['host']} loaded\n"
    covey("stop", "--dir", "run")
    cluster.await_nothing_left()


def test_a_shell_reaches_an_ssh_host_that_shares_no_files(cluster, unshared):
    covey("start", "--dir", "run", "--pilot", "ssh:hosts=n2:1")
    covey("submit", "--dir", "run", "--env", "A=b", "--shell", "echo made > here; sleep 600")
    cluster.until(lambda: tasks_of("run")[0]["memory"])
    assert "= n2 b made" in type_into_shell("1", "test -t 0 && echo = $(hostname) $A $(cat here)")
    covey("shell", "--dir", "run", "--", "sh", "-c", "exit 7", status=7)
    covey("stop", "--dir", "run")
    cluster.await_nothing_left()
