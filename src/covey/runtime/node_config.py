"""What a new node is told, and how that gets to another host."""

import os
import sys

import msgspec
from msgspec.structs import replace

from covey.model.client_messages import PROTOCOL
from covey.model.journal_records import TreeConfig
from covey.model.nodes import TreeSpec
from covey.model.pilots import Allocation
from covey.model.task_spec import Data
from covey.store.run_directory import RunDir
from covey.system import processes
from covey.system.channel import encode, receive_blocking
from covey.system.processes import Identity


class NodeConfig(Data):
    """The plan in its settings is the node's own subtree."""

    dir: str
    parent: str
    settings: TreeConfig
    root: Identity | None  # of an attached run, which no node outlives
    temporary: bool
    allocation: Allocation | None = None
    site: str = "local"
    reference: dict[bytes, bytes] | None = None  # the root's environment
    began: float = 0  # when the allocation was found
    spec: str = ""  # for a pilot that has yet to find its allocation
    depot: str = ""  # its addresses, for hosts that do not share `dir`
    key: bytes = b""  # the run's, for the same
    scratch: str = ""  # what stands in for `dir` on such a host

    def for_child(self, plan: TreeSpec) -> "NodeConfig":
        return replace(self, parent=self.settings.plan.name, settings=replace(self.settings, plan=plan))

    def open_run(self) -> RunDir:
        if not self.scratch:
            return RunDir(self.dir)
        from covey.data.client import RemoteRun

        return RemoteRun(self.scratch, patience=5)

    def save(self) -> str:
        """For the many processes that one command starts."""
        run = RunDir(self.dir)
        os.makedirs(run / "pilots", exist_ok=True)
        with open(path := run / f"pilots/{self.settings.plan.name}.{os.urandom(4).hex()}", "wb") as file:
            file.write(encode(replace(self, key=b"")))
        return path


def remote_command(module: str, *words: str) -> list[str]:
    """Run a module's `main` with a Python that may be another, and refuse it before anything else can go wrong."""
    version = "{}.{}".format(*sys.version_info)
    code = (
        "import os, sys; v = '%d.%d' % sys.version_info[:2]; "
        f"v == '{version}' or sys.exit('covey: the run has Python {version}, and %s on %s is Python %s' "
        "% (sys.executable, os.uname()[1], v)); sys.path[:] = filter(None, sys.path); "
    )
    return [sys.executable, "-u", "-c", code + processes.python_command(module)[-1], str(PROTOCOL), *words]


def check_protocol(protocol: str) -> None:
    if protocol != str(PROTOCOL):
        sys.exit(
            f"covey: the run speaks protocol {protocol}, and the covey on {os.uname().nodename} protocol {PROTOCOL}"
        )


def receive(protocol: str, source: str) -> NodeConfig:
    """From a file, or with "-" from standard input."""
    check_protocol(protocol)
    host = os.uname().nodename
    if source == "-":
        return msgspec.msgpack.decode(receive_blocking(sys.stdin.buffer) or b"", type=NodeConfig)
    try:
        with open(source, "rb") as file:
            return msgspec.msgpack.decode(file.read(), type=NodeConfig)
    except OSError as error:
        sys.exit(
            f"covey: {host} cannot read {source}: {error.strerror}; put the run on a shared file system with --dir"
        )
