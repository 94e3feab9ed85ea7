"""Creates and finds run directories, and reads and writes the small files that say who runs one and how it is going.

There are no locks, since shared file systems often lack them. An incarnation of a node exists once it has made a file
under `nodes/` that did not exist before.
"""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BufferedReader, FileIO
from typing import TypeVar

import msgspec

from covey.model.base_struct import Data
from covey.model.errors import InputError, RunError
from covey.model.journal_records import PilotStateChanged, PolicySpec, RunCounts
from covey.model.nodes import ROOT, Node
from covey.model.protocol_version import PROTOCOL
from covey.model.task_notes import LiveNotes
from covey.store import nfs
from covey.store.atomic_write import write_atomically
from covey.store.frames import READABLE_VERSIONS, VERSION, pack_frame, unpack_frame
from covey.store.node_folders import incarnations_in, place_of
from covey.system.file_systems import reserve, write_chunks
from covey.system.processes import PYTHON, Identity

HOME = ".covey"
"""The folder in which runs go that the user has not named."""

HEARTBEAT_SECONDS = 10.0
"""A live root rewrites its counts every so many seconds, so that other hosts can tell that it lives."""

ROOT_SILENCE_TIMEOUT = 6 * HEARTBEAT_SECONDS
"""A root on another host counts as dead once it has written nothing for this long."""

VERSIONS = f"protocol {PROTOCOL} on Python {PYTHON}"
"""What two processes must share to work together. Pickled code runs only on the Python that made it."""

_RUN_PREFIX = "run-"
_KEY_BYTES = 32
_RECORD_WRITE_SECONDS = 1  # A node's record that is younger than this may be unreadable because it is being written.
_FIRST_ROOT_SECONDS = 10
_STATUS_READS = 5

T = TypeVar("T")


class RunConfig(msgspec.Struct, frozen=True):
    """What the user asked of a run. It is kept in run.json for `covey resume`, by the names of these fields."""

    format: int = VERSION
    max_workers: int | None = None
    pilots: tuple[str, ...] = ()
    depth: int | None = None
    total_resources: dict[str, int] = msgspec.field(default_factory=dict)
    standing: bool = False  # It was made by `covey start`, and goes on when it has nothing to do.
    batch: str | None = None  # The pilot in whose allocations the root itself runs.
    routing: PolicySpec | None = None
    order: PolicySpec | None = None


class NodeRecord(msgspec.Struct, frozen=True):
    """The process and the addresses of one incarnation of a node, as its file under `nodes/` has them."""

    process: Identity
    address: str = ""  # Where its children connect.
    client_socket: str = msgspec.field(default="", name="door")  # The Unix socket where clients on its host connect.
    versions: str = VERSIONS
    data_address: str = msgspec.field(default="", name="depot")  # For hosts that do not share the run directory.
    directory: str = ""  # The run directory's path, as a root has it. A copy of the directory is known by this.
    time: float = 0  # When a manager or a launcher has begun.


class _Status(Data):
    """The contents of the file `tally`: a root's counts of tasks, and when it wrote them."""

    incarnation: int
    time: float
    counts: RunCounts


class RunDir:
    """A run's directory. `run / name` is the path of a file in it."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        self._status_fd: int | None = None
        self._absent: list[str] | None = None

    def __truediv__(self, name: str) -> str:
        return f"{self.path}/{name}"

    # Creating, finding and removing.

    @classmethod
    def create(cls, path: str | os.PathLike[str] | None, config: RunConfig) -> "RunDir":
        """Make a run in a new or empty directory. With no path, it gets the next free number under .covey."""
        try:
            os.path.abspath(path or HOME).encode()  # This raises if the path is not UTF-8.
            run = cls(_make_numbered_folder(HOME) if path is None else path)
            os.makedirs(run.path, mode=0o700, exist_ok=True)
            if os.path.exists(run / "run.json"):
                raise InputError(f"{run.path} holds a run already; go on with `covey resume`, or name another")
            if os.listdir(run.path):
                raise InputError(f"{run.path} is not empty; name a new directory for the run")
            run._fill(config)
        except OSError as error:
            raise InputError(f"cannot make the run directory {error.filename or path}: {error.strerror}") from None
        except UnicodeEncodeError as error:
            raise InputError(f"the path {error.object!r} is not UTF-8; name another directory for the run") from None
        return run

    def _fill(self, config: RunConfig) -> None:
        """Make the files of a new run. If there is no room for them, leave the directory empty for another try."""
        os.chmod(self.path, 0o700)
        os.mkdir(self / "journal")  # Of two that try at once, the second fails here.
        try:
            for folder in ("mail", "nodes", "values"):
                os.mkdir(self / folder)
            with open(os.open(self / "key", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(os.urandom(_KEY_BYTES))
            self.save_config(config)
        except OSError:
            self.empty()
            raise

    def empty(self) -> None:
        """Remove what a run that has no task has put into its directory."""
        from covey.store.run_files import delete_path, own_paths

        for path in own_paths(self.path):
            with suppress(OSError):
                delete_path(path)

    @classmethod
    def find(cls, path: str | os.PathLike[str] | None) -> "RunDir":
        """Return an existing run. With no path, it is the one that this is a task of, or the newest under .covey."""
        path = path or os.environ.get("COVEY_DIR") or _newest_run(HOME)
        if path is None:
            raise InputError(f"no run under {os.path.abspath(HOME)}; start one, or name it with --dir")
        run = cls(path)
        if not run.has("run.json"):
            if run.is_scratch:
                raise InputError(
                    f"{os.uname().nodename} does not share the run directory, so its tasks cannot reach the run; "
                    "send this task to a site that does, with the option `site`"
                )
            raise InputError(f"{run.path} is not a run directory that you can read")
        run.config()  # This raises if the format is too new.
        return run

    @property
    def is_scratch(self) -> bool:
        """Whether this is the folder that a host uses in place of the run directory, which it does not share."""
        return os.path.exists(self / "depot")

    def remove(self) -> None:
        """Delete the run, and .covey too if that leaves it empty."""
        import shutil

        parent = os.path.dirname(self.path)
        is_in_home = os.path.basename(parent) == HOME
        if nfs.is_nfs_like(self.path):
            nfs.delete_files(self.path, os.path.dirname(parent) if is_in_home else parent)
        shutil.rmtree(self.path, ignore_errors=True)
        if is_in_home:
            with suppress(OSError):
                os.rmdir(parent)

    # Its files.

    def config(self) -> RunConfig:
        """Return what the user asked of the run. Raise RunError if it is in a format that this covey cannot read."""
        version = (self.load("run.json", dict[str, object]) or {}).get("format")
        if version not in READABLE_VERSIONS:
            raise RunError(f"{self.path} is in format {version}, and this covey reads format {VERSION}; upgrade covey")
        return self.load("run.json", RunConfig) or RunConfig()

    def save_config(self, config: RunConfig) -> None:
        self.save("run.json", config)

    def save(self, name: str, value: object) -> None:
        """Write a file as JSON, so that no reader sees half of it."""
        write_atomically(self / name, msgspec.json.encode(value))

    def load(self, name: str, kind: type[T]) -> T | None:
        """Return what a JSON file holds, or None if there is no such file. Raise RunError if it is damaged."""
        try:
            return msgspec.json.decode(self.read_all(name), type=kind)
        except FileNotFoundError:
            return None
        except msgspec.DecodeError as error:
            raise RunError(f"{self / name} is damaged: {error}") from None

    def has(self, name: str) -> bool:
        """Tell whether a file or a folder exists. This and the next four see what another host has just done."""
        return nfs.exists_afresh(self / name, self.path)

    def open(self, name: str) -> BufferedReader:
        return BufferedReader(nfs.afresh(FileIO, self / name, self.path))

    def size_of(self, name: str) -> int:
        """Return a file's size, or 0 if there is no such file."""
        with suppress(FileNotFoundError), self.open(name) as file:
            return os.fstat(file.fileno()).st_size
        return 0

    def read_all(self, name: str) -> bytes:
        return nfs.read_afresh(self / name, self.path)

    def read(self, name: str, offset: int, length: int) -> bytes:
        """Return a part of a file."""
        with self.open(name) as file:
            file.seek(offset)
            return nfs.with_the_rest(file.read(length), file.fileno(), length, offset)

    def write(self, name: str, offset: int, chunks: Sequence[bytes | bytearray | memoryview]) -> None:
        """Write into a file at an offset. The file and its folder are made if need be."""
        os.makedirs(os.path.dirname(self / name), exist_ok=True)
        fd = os.open(self / name, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            reserve(fd, offset, sum(map(len, chunks)))
            write_chunks(fd, chunks, offset)
        finally:
            os.close(fd)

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
        """Return the run's random key, which only its owner can read."""
        with open(self / "key", "rb") as file:
            return file.read()

    def secret(self, purpose: str) -> bytes:
        """Return a key for one purpose, derived from the run's. Tickets and job names depend on these labels."""
        return derive_secret(self.key(), purpose)

    def journals(self, node: str | None = None) -> list[tuple[str, str]]:
        """Return the node and the path of every journal, or of one node's.

        The root's come first, and each node's are in the order written.
        """
        found = sorted(incarnations_in(self / "journal", node), key=lambda each: (each[0] != ROOT, each))
        return [(name, path) for name, _, path in found]

    # Who is running it.

    def claim(self, node: str, incarnation: int, record: NodeRecord) -> bool:
        """Try to become this incarnation of a node. Return False if another process has been quicker."""
        path = self / f"nodes/{place_of(node)}.{incarnation}"
        if place_of(node) != node:
            with suppress(FileExistsError):
                os.mkdir(os.path.dirname(path))
        try:
            with open(path, "xb") as file:
                file.write(msgspec.json.encode(record))
        except FileExistsError:
            return False
        return True

    def announce(self, node: str, incarnation: int, record: NodeRecord) -> None:
        """Replace the record of an incarnation that has new addresses."""
        self.save(f"nodes/{place_of(node)}.{incarnation}", record)

    def latest(self, node: str) -> tuple[int, NodeRecord | None]:
        """Return a node's newest incarnation, or 0, and its record. There is none while that is being written."""
        _, incarnation, path = max(self._records_of(node), default=(node, 0, ""))
        return incarnation, self._load_record(path) if path else None

    def node_records(self) -> Iterator[tuple[str, NodeRecord]]:
        """Yield the node's name and the record of every incarnation, in the order of the names."""
        for node, _, path in sorted(self._records_of(None)):
            if record := self._load_record(path):
                yield node, record

    def _records_of(self, node: str | None) -> list[tuple[str, int, str]]:
        try:
            return incarnations_in(self / "nodes", node)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _load_record(self, path: str) -> NodeRecord | None:
        try:
            return self.load(path.removeprefix(self / ""), NodeRecord)
        except RunError:  # It is still being written.
            return None

    def live_root(self) -> tuple[int, NodeRecord | None]:
        """Return the root's newest incarnation, and its record only if it is alive."""
        incarnation, root = self.latest(ROOT)
        while incarnation and root is None and time.time() - self._claimed_at(incarnation) < _RECORD_WRITE_SECONDS:
            time.sleep(0.05)
            incarnation, root = self.latest(ROOT)
        if root is None or self._original_of(root):
            return incarnation, None
        is_alive = root.process.is_alive if root.process.is_on_this_host else self._seems_alive(incarnation, root)
        return incarnation, root if is_alive else None

    def has_live_root(self) -> bool:
        return self.live_root()[1] is not None

    def await_first_root(self) -> None:
        """Wait a little if the run has only just been made, so that its root may still be loading."""
        with suppress(OSError):
            while not self._records_of(ROOT) and not self.is_chained:
                if not 0 <= time.time() - os.path.getmtime(self / "run.json") < _FIRST_ROOT_SECONDS:
                    return
                time.sleep(0.05)

    def original(self) -> "RunDir | None":
        """Return the run that this directory is a copy of, unless it has had a root of its own since."""
        _, root = self.latest(ROOT)
        return self._original_of(root) if root else None

    def _original_of(self, root: NodeRecord) -> "RunDir | None":
        if root.directory in ("", self.path):
            return None
        other = RunDir(root.directory)
        try:
            return other if other._identity() != self._identity() and other.key() == self.key() else None
        except OSError:  # It has been moved, or this host knows it by another path.
            return None

    def _identity(self) -> tuple[int, int]:
        """Return what a copy does not share. The device is left out, since one file system may be mounted twice."""
        return os.stat(self.path).st_ino, os.stat(self / "key").st_ctime_ns

    def refuse_if_copy_of_live_run(self) -> None:
        """Raise RunError if the processes and the batch jobs that this directory names are another run's."""
        original = self.original()
        if original and (original.is_chained or not original.has_ended()):
            raise RunError(f"{self.path} is a copy of {original.path}, which has not ended; use that, or stop it first")

    def _seems_alive(self, incarnation: int, root: NodeRecord) -> bool:
        """Judge a root whose process cannot be seen from here by when it last wrote."""
        status = self._status(incarnation)
        if status and status.counts.state != "running":
            return False
        last_sign = status.time if status else self._claimed_at(incarnation)
        booted_at = time.time() - time.monotonic()
        if root.process.host == os.uname().nodename and last_sign < booted_at:
            return False
        return time.time() - last_sign <= ROOT_SILENCE_TIMEOUT

    def _claimed_at(self, incarnation: int) -> float:
        return os.path.getmtime(self / f"nodes/{ROOT}.{incarnation}")

    def has_ended(self) -> bool:
        """Return whether the newest root has closed the run, as opposed to dying or still running it."""
        incarnation, _ = self.latest(ROOT)
        if not incarnation:
            return True
        counts = self.counts(incarnation)
        return counts is not None and counts.state != "running"

    def has_work(self) -> bool:
        """Return whether the newest root has left tasks to run, or has not said."""
        counts = self.latest_counts()
        return counts is None or counts.state in ("running", "stopped")

    @property
    def is_chained(self) -> bool:
        """Whether a batch job is to take the run up, if none has it now. See client/job_chain.py."""
        return self.has("batch") and not self.has("batch/over") and not self.original()

    @property
    def is_stalled(self) -> bool:
        """Whether the last job of its chain could not queue the next."""
        return self.has("batch/stalled")

    # What the root publishes. The journals hold the same facts, and these files only spare reading them.

    def publish(
        self,
        incarnation: int,
        counts: RunCounts,
        nodes: list[Node] | None,
        pilots: list[PilotStateChanged] | None = None,
    ) -> None:
        """Write the root's counts of tasks, and its nodes and pilots unless they are None."""
        if pilots is not None:
            self.save("pilots.json", pilots)
        if nodes is not None:
            self.save("tree.json", nodes)
            absent = [node.name for node in nodes if node.state != "up"]
            if absent != self._absent:
                self.save("absent.json", absent)
                self._absent = absent
        # The counts change often, so they are written in place, with a checksum, and not renamed.
        if self._status_fd is None:
            self._status_fd = os.open(self / "tally", os.O_WRONLY | os.O_CREAT, 0o600)
        status = _Status(incarnation, time.time(), counts)
        os.pwrite(self._status_fd, pack_frame(msgspec.msgpack.encode(status)), 0)
        nfs.show_writes(self._status_fd)

    def counts(self, incarnation: int) -> RunCounts | None:
        """Return the published counts of tasks, if they are from this incarnation of the root."""
        status = self._status(incarnation)
        return status.counts if status else None

    def latest_counts(self) -> RunCounts | None:
        """Return the counts of tasks that the newest root has published, if it has."""
        incarnation, _ = self.latest(ROOT)
        return self.counts(incarnation)

    def nodes(self) -> list[Node]:
        """Return the nodes as the root last published them."""
        return self._load_published("tree.json", list[Node])

    def absent_nodes(self) -> list[str]:
        """Return the names of those that are not up. Unlike `nodes`, this is short in a tree of any size."""
        return self._load_published("absent.json", list[str])

    def pilots(self) -> list[PilotStateChanged]:
        """Return each pilot's state as the root last published it."""
        return self._load_published("pilots.json", list[PilotStateChanged])

    def publish_notes(self, notes: LiveNotes) -> None:
        self.save("notes.json", notes)

    def notes(self) -> LiveNotes | None:
        """Return the actors, the services and the progress as the root last published them, if it ever has."""
        try:
            return self.load("notes.json", LiveNotes)
        except RunError:
            return None

    def _load_published(self, name: str, kind: type[list[T]]) -> list[T]:
        try:
            return self.load(name, kind) or []
        except RunError:  # These files are not synced, so a power cut may empty them.
            return []

    def _status(self, incarnation: int) -> _Status | None:
        for _ in range(_STATUS_READS):  # A read may meet a write halfway.
            with suppress(FileNotFoundError):
                if payload := unpack_frame(self.read_all("tally")):
                    status = msgspec.msgpack.decode(payload, type=_Status)
                    return status if status.incarnation == incarnation else None
        return None


def _run_numbers(home: str) -> list[int]:
    """Return the numbers of the folders named `run-N`, in order."""
    try:
        names = os.listdir(home)
    except (FileNotFoundError, NotADirectoryError):
        return []
    suffixes = (name.removeprefix(_RUN_PREFIX) for name in names if name.startswith(_RUN_PREFIX))
    return sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())


def _newest_run(home: str) -> str | None:
    for number in reversed(_run_numbers(home)):
        path = f"{home}/{_RUN_PREFIX}{number}"
        if RunDir(path).has("run.json"):
            return path
    return None


def _make_numbered_folder(home: str) -> str:
    """Make the next `run-N`, and return its path. Other runs may be making and removing theirs, and `home` too."""
    while True:
        with suppress(FileExistsError):
            os.mkdir(home)
        path = f"{home}/{_RUN_PREFIX}{max(_run_numbers(home), default=0) + 1}"
        try:
            os.mkdir(path, 0o700)
        except FileExistsError:
            continue
        except FileNotFoundError:
            if os.path.islink(home):  # It dangles, so trying again would not help.
                raise
            continue
        return path


def derive_secret(key: bytes, purpose: str) -> bytes:
    """Return what `RunDir.secret` gives in a run that has this key."""
    from hashlib import sha256  # It loads OpenSSL, which a root with no client but its owner can do without.

    return sha256(key + purpose.encode()).digest()
