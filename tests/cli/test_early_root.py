"""These tests check the root's process that a command starts before it knows its run."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from support import is_alive, processes_of_test, wait_for


@pytest.fixture
def waiting_command(workdir):
    """Yield a `covey run` that waits for its list of commands, and the process that is to become its root."""
    os.mkfifo("commands.txt")
    with subprocess.Popen(["covey", "run", "--dir", "run", "commands.txt"]) as command:
        wait_for(psutil.Process(command.pid).children)
        [root] = psutil.Process(command.pid).children()
        yield command, root
        command.kill()


def test_it_becomes_the_root_and_writes_to_the_log_of_the_run(waiting_command):
    command, root = waiting_command
    Path("commands.txt").write_text(f"readlink /proc/{root.pid}/fd/2 > errors\n")
    assert command.wait() == 0
    assert Path("errors").read_text().strip() == os.path.realpath("run/log")


def test_another_takes_its_place_if_it_has_died(waiting_command):
    command, root = waiting_command
    root.kill()
    wait_for(lambda: not is_alive(root.pid))
    Path("commands.txt").write_text("touch made\n")
    assert command.wait() == 0
    assert Path("made").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_it_ends_with_a_command_that_starts_no_run(waiting_command, number):
    command, root = waiting_command
    command.send_signal(number)
    wait_for(lambda: not is_alive(root.pid))


def test_a_refused_command_leaves_no_process(covey):
    covey("run", "--no-such-flag", status=2)
    assert not processes_of_test()
