"""What a new node is told, and how that reaches a process on another host."""

import os
import sys
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from covey.model.base_struct import Data
from covey.model.journal_records import TreeConfig
from covey.model.nodes import TreeSpec
from covey.model.pilots import Allocation
from covey.model.protocol_version import PROTOCOL
from covey.store.node_folders import place_of
from covey.store.run_directory import RunDir
from covey.system import processes
from covey.system.channel import encode, receive_blocking
from covey.system.processes import Identity

STDIN = "-"
"""In place of a file's path, this says that the `NodeConfig` comes on standard input."""

_DATA_SERVER_TIMEOUT = 5.0


class NodeConfig(Data):
    """All that one node must know to start. The plan in its `tree` is the node's own subtree."""

    dir: str
    parent: str
    tree: TreeConfig
    attached_root: Identity | None  # the root's process, if the run is attached, so that no node may outlive it
    temporary: bool  # the run directory is deleted at the end, so it need not be synced
    allocation: Allocation | None = None
    site: str = "local"
    root_env: dict[bytes, bytes] | None = None  # from which a launcher tells what its allocation has changed
    allocation_found: float = 0  # Unix seconds
    pilot_spec: str = ""  # for a pilot that has yet to find its allocation
    data_addresses: str = ""  # where the root serves the run directory to hosts that do not share it
    key: bytes = b""  # the run's key, for those hosts
    scratch: str = ""  # the local folder that such a host uses in place of `dir`
    relay: str = ""  # with `via`, where a login node relays the links to the root; `dir` is then a folder of its own
    variables: tuple[tuple[str, str], ...] = ()  # which a pilot's keys set on all its hosts
    root_python: str = ""  # its version
    root_umask: int | None = None
    limits: tuple[tuple[int, int, int], ...] = ()  # those of the allocation's first process, for its other hosts
    umask: int | None = None  # likewise

    @property
    def plan(self) -> TreeSpec:
        return self.tree.tree

    @property
    def name(self) -> str:
        return self.tree.tree.name

    @property
    def is_launcher(self) -> bool:
        return self.tree.tree.hardware is not None

    def for_child(self, plan: TreeSpec) -> "NodeConfig":
        return replace(self, parent=self.name, tree=replace(self.tree, tree=plan))

    def open_run(self, timeout: float = _DATA_SERVER_TIMEOUT) -> RunDir:
        """Return the run directory, which is reached through the root if this host does not share it."""
        if not self.scratch:
            return RunDir(self.dir)
        from covey.data.client import RemoteRun

        return RemoteRun(self.scratch, timeout)

    def save(self) -> str:
        """Write this to a new file in the run directory, without the key, and return the file's path.

        That is how it reaches a batch job.
        """
        return self.save_file(encode(replace(self, key=b"")))

    def save_file(self, data: bytes) -> str:
        """Write a new file for the processes that this node starts on other hosts, and return its path."""
        path = RunDir(self.dir) / f"pilots/{place_of(self.name)}.{os.urandom(4).hex()}"
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)
        return path


def with_own_limits(config: NodeConfig) -> NodeConfig:
    """Add what this process would pass on to its children, since few batch systems pass it on to other hosts.

    SSH hosts are left alone: each has its own, and runs the pilot's set-up lines itself.
    """
    if not config.allocation or config.allocation.system == "ssh":
        return replace(config, limits=(), umask=None)
    from covey.sites.allocations import own_host
    from covey.system.limits import own_limits

    limits = own_limits() if own_host(config.allocation, os.environ) else ()  # Those of a login node would not do.
    return replace(config, limits=limits, umask=processes.own_umask())


def remote_command(program: str, *args: str) -> list[str]:
    """Return the argv that runs one of covey's programs on another host, whose Python may be another.

    A Python that is too old for covey is refused before anything is imported. The program gets the number of this
    covey's protocol as its first argument, for `check_protocol`.
    """
    preamble = (
        "import os, sys; v = sys.version_info[:2]; "
        f"v >= (3, 11) or sys.exit('covey: the run has Python {processes.PYTHON}, and %s on %s is Python %d.%d' "
        "% ((sys.executable, os.uname()[1]) + v)); sys.path[:] = filter(None, sys.path); "
    )
    *_, code = processes.python_command(program)
    return [sys.executable, "-u", "-c", preamble + code, str(PROTOCOL), *args]


def check_protocol(protocol: str) -> None:
    """Exit with a message unless this covey speaks the protocol of the run that has started it."""
    if protocol != str(PROTOCOL):
        host = os.uname().nodename
        sys.exit(f"covey: the run speaks protocol {protocol}, and the covey on {host} protocol {PROTOCOL}")


def read_config(protocol: str, source: str) -> NodeConfig:
    """Read the configuration of a process that `remote_command` has started, from a file or from `STDIN`."""
    check_protocol(protocol)
    if source == STDIN:
        return msgspec.msgpack.decode(receive_blocking(sys.stdin.buffer) or b"", type=NodeConfig)
    with open_source(source) as file:
        return msgspec.msgpack.decode(file.read(), type=NodeConfig)


def open_source(source: str) -> BinaryIO:
    """Open a file that `NodeConfig.save_file` has written, or exit with a message."""
    try:
        return open(source, "rb")
    except OSError as error:
        problem = f"{os.uname().nodename} cannot read {source}: {error.strerror}"
        sys.exit(f"covey: {problem}; put the run on a shared file system with --dir")
