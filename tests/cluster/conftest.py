import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

_TESTBED = [sys.executable, Path(__file__).with_name("testbed")]


class Cluster:
    """The test bed, as seen from its head node."""

    nodes = ("n1", "n2", "n3", "n4")

    def run(self, *words, **options):
        """A command's output. It must succeed."""
        done = subprocess.run(words, capture_output=True, text=True, stdin=subprocess.DEVNULL, **options)
        assert done.returncode == 0, f"{words}\n{done.stdout}{done.stderr}"
        return done.stdout

    def on(self, node, *words):
        """The same on a node, even one that is cut off."""
        return self.run(*_TESTBED, "on", node, *words)

    def cut(self, node):
        self.run(*_TESTBED, "cut", node)

    def heal(self, node):
        self.run(*_TESTBED, "heal", node)

    def kill(self, node):
        self.run(*_TESTBED, "kill", node)

    def up(self):
        self.run(*_TESTBED, "up")

    def states(self):
        return dict(line.split() for line in self.run(*_TESTBED, "status").splitlines())

    def jobs(self):
        return self.run("squeue", "--noheader", "--format=%i").split()

    def until(self, condition, timeout=90):
        deadline = time.monotonic() + timeout
        while not (value := condition()):
            assert time.monotonic() < deadline, "the condition never came true"
            time.sleep(0.1)
        return value


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Whatever a test does to the cluster, the next finds all nodes up and the queue empty."""
    if "COVEY_TESTBED" not in os.environ or socket.gethostname() != "head":
        pytest.skip("needs the test bed: run `make test-cluster` as root")
    monkeypatch.chdir(tmp_path)
    cluster = Cluster()
    yield cluster
    cluster.run("scancel", "--me")
    cluster.up()
    for node, state in cluster.states().items():
        if state == "cut":
            cluster.heal(node)
    cluster.until(lambda: not cluster.jobs())
