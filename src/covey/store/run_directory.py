"""The run directory: where its files lie, and the small ones that say who is running it."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

import msgspec

from covey.model.base_struct import Data
from covey.model.client_messages import PROTOCOL
from covey.model.errors import InputError, RunError
from covey.model.journal_records import PilotStateChanged, PolicySpec, RunCounts
from covey.model.nodes import ROOT, Node
from covey.store.atomic_write import DRAFT_SUFFIX, write_atomically
from covey.store.journal import VERSION, pack_frame, unpack_frame
from covey.system.processes import Identity

HOME = ".covey"
PULSE = 10.0
"""A live root rewrites its tally this often, so that other hosts can tell that it lives."""

VERSIONS = f"protocol {PROTOCOL} on Python {sys.version_info.major}.{sys.version_info.minor}"
"""What two processes must share to work together. Pickled code runs only on the Python that made it."""

T = TypeVar("T")


class RunConfig(msgspec.Struct, frozen=True):
    """What the user asked of a run. Kept in run.json, for `resume`."""

    format: int = VERSION
    max_workers: int | None = None
    pilots: tuple[str, ...] = ()
    depth: int | None = None
    total_resources: dict[str, int] = msgspec.field(default_factory=dict)
    standing: bool = False  # made by `covey start`: it goes on when it has nothing to do
    batch: str | None = None  # the pilot in whose allocations the root itself runs
    routing: PolicySpec | None = None
    order: PolicySpec | None = None


class NodeRecord(msgspec.Struct, frozen=True):
    """One incarnation of a node."""

    process: Identity
    address: str = ""  # where its children connect
    door: str = ""  # where clients on its host connect
    versions: str = VERSIONS
    depot: str = ""  # where hosts connect that do not share the run directory


class _Status(Data):
    incarnation: int
    time: float
    tally: RunCounts


class RunDir:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._tally_fd: int | None = None

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    @classmethod
    def create(cls, path: str | os.PathLike[str] | None, setup: RunConfig) -> "RunDir":
        """With no path, the next free number under .covey."""
        try:
            os.path.abspath(path or HOME).encode()
            run = cls(_new_folder(HOME) if path is None else path)
            os.makedirs(run.path, mode=0o700, exist_ok=True)
            if os.path.exists(run / "run.json"):
                raise InputError(f"{run.path} holds a run already; go on with `covey resume`, or name another")
            if os.listdir(run.path):
                raise InputError(f"{run.path} is not empty; name a new directory for the run")
            os.chmod(run.path, 0o700)
            for folder in ("journal", "mail", "nodes", "values"):
                os.mkdir(run / folder)
            with open(os.open(run / "key", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(os.urandom(32))
            run.save_setup(setup)
        except OSError as error:
            raise InputError(f"cannot make the run directory {error.filename or path}: {error.strerror}") from None
        except UnicodeEncodeError as error:
            raise InputError(f"the path {error.object!r} is not UTF-8; name another directory for the run") from None
        return run

    @classmethod
    def find(cls, path: str | os.PathLike[str] | None) -> "RunDir":
        """With no path: the run that this is a task of, or else the newest under .covey."""
        path = path or os.environ.get("COVEY_DIR") or _newest(HOME)
        if path is None:
            raise InputError(f"no run under {os.path.abspath(HOME)}; start one, or name it with --dir")
        run = cls(path)
        if not os.path.exists(run / "run.json"):
            if os.path.exists(run / "depot"):
                raise InputError(
                    f"{os.uname().nodename} does not share the run directory, so its tasks cannot reach the run; "
                    "send this task to a site that does, with the option `site`"
                )
            raise InputError(f"{run.path} is not a run directory that you can read")
        run.setup()
        return run

    def remove(self) -> None:
        import shutil

        shutil.rmtree(self.path, ignore_errors=True)
        if os.path.basename(home := os.path.dirname(self.path)) == HOME:
            with suppress(OSError):
                os.rmdir(home)

    def setup(self) -> RunConfig:
        version = (self.load("run.json", dict[str, object]) or {}).get("format")
        if version != VERSION:
            raise RunError(f"{self.path} is in format {version}, and this covey reads format {VERSION}; upgrade covey")
        return self.load("run.json", RunConfig) or RunConfig()

    def save_setup(self, setup: RunConfig) -> None:
        self.save("run.json", setup)

    def sync(self, *names: str) -> None:
        """Put files or folders on the disk. A file system that cannot do so is no reason to stop."""
        for name in names:
            with suppress(OSError):
                fd = os.open(self / name, os.O_RDONLY)
                try:
                    os.fsync(fd)
                finally:
                    os.close(fd)

    def key(self) -> bytes:
        with open(self / "key", "rb") as file:
            return file.read()

    def secret(self, purpose: str) -> bytes:
        from hashlib import sha256

        return sha256(self.key() + purpose.encode()).digest()

    def read(self, name: str, offset: int, length: int) -> bytes:
        with open(self / name, "rb") as file:
            file.seek(offset)
            return file.read(length)

    def journals(self, node: str | None = None) -> list[tuple[str, str]]:
        """Each journal's node and path: the root's first, and each node's in the order written."""
        parts = [name.rpartition(".") for name in os.listdir(self / "journal")]
        order = sorted((name != ROOT, name, int(n)) for name, _, n in parts if n.isdecimal() and node in (None, name))
        return [(name, self / f"journal/{name}.{number}") for _, name, number in order]

    # Who is running it. There are no locks: an incarnation exists once it has made a file that did not.

    def latest(self, node: str) -> tuple[int, NodeRecord | None]:
        """The node's newest incarnation, or 0. It has no presence while it is being born."""
        number = 0
        while os.path.exists(self / f"nodes/{node}.{number + 1}"):
            number += 1
        try:
            return number, self.load(f"nodes/{node}.{number}", NodeRecord)
        except RunError:
            return number, None

    def presences(self) -> Iterator[tuple[str, NodeRecord]]:
        """Every incarnation of every node, in the order of their names."""
        with suppress(FileNotFoundError):
            for file in sorted(os.listdir(self / "nodes")):
                with suppress(RunError):  # still being written
                    if not file.endswith(DRAFT_SUFFIX) and (presence := self.load(f"nodes/{file}", NodeRecord)):
                        yield file.rpartition(".")[0], presence

    def has_ended(self) -> bool:
        """Whether the newest root has closed the run, as opposed to dying or still running it."""
        number = self.latest(ROOT)[0]
        tally = self.tally(number)
        return not number or (tally is not None and tally.state != "running")

    def has_work(self) -> bool:
        """Whether the newest root has left tasks to run, or has not said."""
        tally = self.tally(self.latest(ROOT)[0])
        return tally is None or tally.state in ("running", "stopped")

    def claim(self, node: str, number: int, presence: NodeRecord) -> bool:
        try:
            with open(self / f"nodes/{node}.{number}", "xb") as file:
                file.write(msgspec.json.encode(presence))
        except FileExistsError:
            return False
        return True

    def announce(self, node: str, number: int, presence: NodeRecord) -> None:
        """The incarnation has new addresses."""
        self.save(f"nodes/{node}.{number}", presence)

    @property
    def is_chained(self) -> bool:
        """Whether a batch job is to take the run up, if none has it now."""
        return os.path.exists(self / "batch") and not os.path.exists(self / "batch/over")

    def live_root(self) -> tuple[int, NodeRecord | None]:
        """The root's newest incarnation, with its presence only if it is alive."""
        number, root = self.latest(ROOT)
        if number and root is None and time.time() - os.path.getmtime(self / f"nodes/{ROOT}.{number}") < 1:
            time.sleep(0.05)
            return self.live_root()
        if root is None or root.process.is_near:
            return number, root if root and root.process.is_alive else None
        status = self._status(number)
        seen = status.time if status else os.path.getmtime(self / f"nodes/{ROOT}.{number}")
        rebooted = root.process.host == os.uname().nodename and seen < time.time() - time.monotonic()
        closed = status is not None and status.tally.state != "running"
        return number, None if rebooted or closed or time.time() - seen > 6 * PULSE else root

    # What the root publishes. The journals hold the same facts; these files only spare reading them.

    def publish(
        self,
        incarnation: int,
        tally: RunCounts,
        nodes: list[Node] | None,
        pilots: list[PilotStateChanged] | None = None,
    ) -> None:
        if pilots is not None:
            self.save("pilots.json", pilots)
        if nodes is not None:
            self.save("tree.json", nodes)
        if self._tally_fd is None:
            self._tally_fd = os.open(self / "tally", os.O_WRONLY | os.O_CREAT, 0o600)
        os.pwrite(self._tally_fd, pack_frame(msgspec.msgpack.encode(_Status(incarnation, time.time(), tally))), 0)

    def tally(self, incarnation: int) -> RunCounts | None:
        status = self._status(incarnation)
        return status.tally if status else None

    def nodes(self) -> list[Node]:
        try:
            return self.load("tree.json", list[Node]) or []
        except RunError:  # emptied by a power cut
            return []

    def pilots(self) -> list[PilotStateChanged]:
        with suppress(RunError):
            return self.load("pilots.json", list[PilotStateChanged]) or []
        return []

    def _status(self, incarnation: int) -> _Status | None:
        for _ in range(5):  # A read may meet a write halfway.
            with suppress(FileNotFoundError), open(self / "tally", "rb") as file:
                if payload := unpack_frame(file.read()):
                    status = msgspec.msgpack.decode(payload, type=_Status)
                    return status if status.incarnation == incarnation else None
        return None

    def save(self, name: str, value: object) -> None:
        write_atomically(self / name, msgspec.json.encode(value))

    def load(self, name: str, kind: type[T]) -> T | None:
        try:
            with open(self / name, "rb") as file:
                return msgspec.json.decode(file.read(), type=kind)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise RunError(f"{self / name} is damaged: {error}") from None


def _numbers(home: str) -> list[int]:
    try:
        return sorted(int(name[4:]) for name in os.listdir(home) if name.startswith("run-") and name[4:].isdecimal())
    except (FileNotFoundError, NotADirectoryError):
        return []


def _newest(home: str) -> str | None:
    paths = (f"{home}/run-{number}" for number in reversed(_numbers(home)))
    return next((path for path in paths if os.path.exists(f"{path}/run.json")), None)


def _new_folder(home: str) -> str:
    while True:  # Other runs may be making and removing theirs, and `home` with them.
        with suppress(FileExistsError):
            os.mkdir(home)
        path = f"{home}/run-{max(_numbers(home), default=0) + 1}"
        try:
            os.mkdir(path, 0o700)
        except FileExistsError:
            continue
        except FileNotFoundError:
            if os.path.islink(home):
                raise
            continue
        return path
