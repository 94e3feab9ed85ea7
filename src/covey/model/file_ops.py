"""What a task that has files does on its node. Journals store these: add fields at the end, with defaults.

Such a task is a Command whose `setting` is an encoded Setting, and whose last value is an encoded list of chores.
A file's name is relative to the folder of the place where the task runs.
"""

from covey.model.task_spec import Data


class SiteStorage(Data):
    """Where a site keeps a workflow's files."""

    site: str
    folder: bytes
    url: str = ""  # of the folder, for hosts that cannot see it
    private: bool = False  # other hosts may not see it


class FileContext(Data):
    """What the tasks of one plan have in common."""

    catalog: bytes
    plan: int  # when it was made, in nanoseconds
    places: tuple[SiteStorage, ...]
    scratch: bool = False  # the folders are covey's own, and tasks start in them
    latest: str = ""  # of a sub-workflow: the key of the record that says which of its plans counts


class InputFile(Data):
    name: bytes
    origin: str = ""  # the key of the record that says where it is; none if it simply lies in the folder
    optional: bool = False
    staged: bool = False  # it came from outside, and its record's `result` is its StageIn


class Program(Data):
    words: list[bytes] | None = None  # None: the command's own
    env: tuple[tuple[bytes, bytes | None], ...] = ()
    cwd: bytes | None = None
    installed: tuple[str, str] | None = None  # the site and path, in the transformation catalog


class RunProgram(Data, tag="run"):
    """Run a program, and record what it made of which inputs."""

    label: str
    key: str  # of its record; none if it is not to have one
    command: str  # a digest of all that it does, apart from its inputs
    since: int  # the plan in which it last changed
    inputs: list[InputFile]
    outputs: list[bytes]
    programs: dict[str, Program]  # by site; "" stands for any
    streams: tuple[bytes | None, bytes | None, bytes | None] = (None, None, None)
    optional: tuple[bytes, ...] = ()  # outputs that it need not write
    checkpoints: tuple[bytes, ...] = ()  # outputs that its next attempt reads
    after: tuple[int, ...] = ()  # earlier chores in its list that must have succeeded
    cached: bool = False  # an earlier record will do, and holds what the program printed
    warning: int = 0  # the signal that tells the program that its time is nearly up


class Placeholder(Data, tag="stand-in"):
    """Take a program's time, and write small outputs, in the run directory."""

    label: str
    seconds: float
    inputs: list[bytes]
    outputs: list[bytes]


class StageIn(Data, tag="stage-in"):
    name: bytes
    key: str
    sources: list[bytes]  # paths and URLs, the best first
    sha256: str = ""
    executable: bool = False


class FetchInput(Data, tag="bring"):
    """Copy a file here from the site that has it."""

    file: InputFile


class StageOut(Data, tag="stage-out"):
    file: InputFile
    target: bytes


class RemoveFile(Data, tag="remove"):
    file: InputFile


FileOp = RunProgram | Placeholder | StageIn | FetchInput | StageOut | RemoveFile
