"""What a volunteer and the gate say to each other. Letters are numbered, and any gap ends the session."""

from msgspec import Struct

from covey.core.events import (
    AnswerDataspaceCall,
    BatchProgressed,
    DataspaceCalled,
    KillTask,
    OutputWritten,
    SendSignal,
    StartBatch,
    UsageSampled,
)

CHUNK = 1 << 20
LETTER_BYTES = 32 << 20
BLOBS = "blobs"
"""The folder under a volunteer's `values` in which a stored value's file is named by its hash."""

PROGRAMS = b".covey-bin"
"""The folder in a task's directory for programs that were sent with it."""


class Body(Struct, tag=True, array_like=True):
    pass


class Blob(Struct, array_like=True, frozen=True):
    digest: bytes
    size: int


class File(Struct, array_like=True, frozen=True):
    name: bytes
    blob: Blob
    executable: bool = False


# From the volunteer.


class Join(Body):
    versions: str
    host: str
    cores: int
    gpus: int
    memory: int
    speed: float


class Leave(Body):
    pass


class Fetch(Body):
    digest: bytes
    offset: int


class UploadChunk(Body):
    """Of a large value or an output. The next letter that needs one takes the oldest that is whole."""

    data: bytes
    last: bool


class OutputFile(Body):
    """A task has left this output."""

    slot: int
    name: bytes
    executable: bool


# From the gate.


class Welcome(Body):
    node: str
    beat: float
    lost_after: float


class Disconnect(Body):
    reason: str
    then: str  # "join" again, "leave" in peace, or "fail"


class RunBatch(Body):
    start: StartBatch
    values: list[Blob]
    modules: list[File]
    files: list[File]  # with any of these or of `outputs`, it gets a directory of its own
    outputs: list[bytes]


class Response(Body):
    respond: AnswerDataspaceCall
    values: list[Blob]


class Chunk(Body):
    data: bytes


class UploadAck(Body):
    """One more UploadChunk may come."""


Inward = (
    Join | Leave | Fetch | UploadChunk | OutputFile | BatchProgressed | OutputWritten | UsageSampled | DataspaceCalled
)
Outward = Welcome | Disconnect | RunBatch | Response | Chunk | UploadAck | KillTask | SendSignal


class FromVolunteer(Struct, array_like=True):
    process: int  # the same for as long as `covey join` runs
    session: int
    number: int
    body: Inward | None  # None: a heartbeat


class ToVolunteer(Struct, array_like=True):
    session: int
    number: int  # 0 stands outside the sequence
    body: Outward | None
