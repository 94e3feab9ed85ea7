"""The ways of executing a task, which are the table's columns, and the run that each of them gets.

Every way's run has the same shape, so that one check serves them all:

- Two plain nodes, and one node with GPUs for each copy of a task. Only a task that asks for a GPU is sure to go there,
  so a check can fill "the node" and know where its other tasks wait.
- The root's own node, whose site is `local`. A task of the way must never run there.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from support import COVEY, signal_all, status_of, wait_for
from support import covey as cli

import covey

CORES = 48
GPUS = 4
GIGABYTES = 16
"""What each node claims to have. The tasks mostly sleep, so the machine need not have it."""

_PLAIN_NODE = f"cores={CORES},memory={GIGABYTES}G"
_GPU_NODE = f"{_PLAIN_NODE},gpus={GPUS}"


def add_local_nodes(way, ensemble):
    ensemble.add_pilot(f"local:nodes=2,{_PLAIN_NODE},gpus=0,site={way.site}")
    ensemble.add_pilot(f"local:nodes={way.copies},{_GPU_NODE},site={way.site}")
    _restart_a_launcher(way, ensemble)
    return []


def _restart_a_launcher(way, ensemble):
    """Lower one node's score, for `threshold`. Unlike those of other ways, local nodes have no measured speed."""
    victim = _await_launchers(way)[-1]
    ensemble.options(replicas=2).command("true").result(60)  # A run keeps scores from its first replicated task on.
    os.kill(victim["pid"], signal.SIGKILL)
    wait_for(lambda: any(node["name"] == victim["name"] and node["pid"] != victim["pid"] for node in _launchers()))


def add_ssh_hosts(way, ensemble):
    """Add three hosts of the test bed, which stay for as long as the run."""
    ensemble.add_pilot(f"ssh:hosts=n1,n2,{_PLAIN_NODE},gpus=0,min=1,site={way.site}")
    ensemble.add_pilot(f"ssh:hosts=n3,{_GPU_NODE},min=1,site={way.site}")
    return []


def add_volunteers(way, ensemble):
    """Start three volunteers on loopback, each in a folder of its own, and return their processes."""
    ticket = Path("ticket").absolute()
    ticket.write_text(cli("ticket", "--dir", "run", "--address", "127.0.0.1").stdout)
    volunteers = []
    for number, gpus in enumerate([0, 0, GPUS]):
        home = Path(f"volunteer-{number}").absolute()
        home.mkdir()
        env = {"TEST_MARK": os.environ["TEST_MARK"], "PATH": "/usr/bin:/bin", "HOME": home, "TMPDIR": home}
        argv = [*COVEY, "join", f"-j{CORES}", f"--gpus={gpus}", f"--memory={GIGABYTES}G", ticket]
        volunteers.append(subprocess.Popen(argv, cwd=home, env=env))
    return volunteers


@dataclass(frozen=True)
class Way:
    """One way of executing a task."""

    name: str
    options: dict = field(default_factory=dict)  # Every task has these, unless its check overrides them.
    kinds: tuple = ("function", "command")
    site: str = "nodes"
    add_nodes: Callable = add_local_nodes  # It returns the processes that it has started.
    has_files: bool = False  # Every task then declares an input and an output.

    @property
    def ranks(self):
        """The number of processes that a task has on one node."""
        return self.options.get("ranks", 1)

    @property
    def copies(self):
        """The number of nodes on which a task runs."""
        return self.options.get("replicas", 1)

    @property
    def nodes(self):
        """The number of nodes that the way's run has for its tasks."""
        return 2 + self.copies


LOCAL_WAYS = [
    Way("process"),
    Way("thread", {"executor": "thread"}, kinds=("function",)),
    Way("mpi", {"ranks": 2}),
    Way("volunteer", site="volunteer", add_nodes=add_volunteers),
    # With the quorum, no copy is stopped because another was quicker.
    Way("replicated", {"replicas": 2, "quorum": 2}),
    Way("files", has_files=True),
]
CLUSTER_WAYS = [Way("ssh", add_nodes=add_ssh_hosts)]


@dataclass
class Run:
    """A live run, which all the checks of one way share."""

    way: Way
    ensemble: covey.Ensemble
    own_node: str  # It is the root's, and no part of the way.
    reports: Path  # Every node sees this folder, even if it does not see the working directory.
    stopped: bool = False


def _launchers():
    return [node for node in status_of("run")["nodes"] if node["role"] == "launcher" and node["state"] == "up"]


def _await_launchers(way):
    """Return the run's launchers once all are up: the way's, and the root's own."""
    return wait_for(lambda: len(launchers := _launchers()) == way.nodes + 1 and launchers)


@contextmanager
def start_run(way, workdir, reports):
    """Start the way's run in `workdir`, which is the working directory until the run is stopped."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(workdir)
        patch.setenv("TEST_MARK", os.urandom(8).hex())
        patch.setenv("PATH", os.path.dirname(sys.executable), prepend=":")  # mpi4py's own mpiexec is there.
        patch.setenv("COVEY_FILE_WAIT", "0.1")
        patch.setenv("COVEY_LOST_AFTER", "300")  # On a loaded machine, a lost node would run a probe twice.
        processes = []
        try:
            cli("start", "--dir", "run", "-j", CORES, "--total-resources", "licence=1")
            (own_node,) = wait_for(_launchers)
            run = Run(way, covey.connect("run"), own_node["name"], reports)
            processes = way.add_nodes(way, run.ensemble)
            _await_launchers(way)
            yield run
            cli("stop", "--dir", "run")
            run.ensemble.shutdown()
        finally:
            signal_all(signal.SIGKILL)
            for process in processes:
                process.wait()
