"""The messages between a shim and the server. The shims import this module only for the type checker.

A message is a marshalled tuple, after its length in four bytes. The shim's first message is its request, whose fields
request.py lists. Later messages begin with their kind:

    The server sends                   The shim
    exit STATUS                        exits
    write FD DATA                      writes to its own output or errors
    read PATH LIMIT                    answers with the file's bytes, or with the text of an error
    hold                               sends `stop` when it gets SIGTERM
    call SYS_PATH MODULE ARGUMENT...   goes on in the `main` of srun.py or stepd.py, with the messages below

    srun or salloc gets                srun or salloc sends
    more NUMBER                        input NUMBER DATA, which is that chunk of its input, and empty at the end
    signal NUMBER                      signal NUMBER, when it has caught one
                                       ended STATUS REMAINING, when one of its children has ended

    stepd gets                         stepd sends
    input NUMBER DATA                  more NUMBER, when its tasks can take that chunk of the input
    signal NUMBER                      ended RANK RETURNCODE CPU_SECONDS PEAK_MEMORY
                                       done, when all its tasks have ended

When the connection breaks, the shim waits for a new server and repeats its request. That server runs the command from
its start, and finds in server_journal.py what has been decided. The shim prints and starts nothing twice. After `call`
or `hold`, it tells the new server again what has ended.

When a run is resumed, a job may load the shim of release 0.1.0 just before the server writes it anew. Its request has
only six fields, and the server answers with a `call` of become.py, which that shim obeys through stored.py.
"""

from typing import TypedDict


class StepLaunch(TypedDict):
    """What srun needs to start the stepds of a step."""

    job_id: int
    step_id: int
    cwd: bytes
    streams: list[bytes | None]  # files for the input, output and errors that all tasks share; None for srun's own
    append: bool  # Output files are not truncated.
    terminal: bool  # The step's one task uses srun's terminal.
    nodes: bytes  # an encoded pair: a GangMember for each node, and the real Allocation that they are in, or None
    mpi: str  # the value of --mpi
    programs: list[list[bytes]]  # an argv for each distinct program among the tasks


class StepdSettings(TypedDict):
    """What a stepd needs to know of all its tasks."""

    env: dict[bytes, bytes]
    cwd: bytes
    umask: int
    terminal: bool  # The task inherits the stepd's streams.
    label_width: int  # of the rank that goes before each line of output; 0 for no label
    line_buffered: bool
    waits_for_children: bool  # The stepd lasts until all the tasks' descendants have ended.
    own_process_group: bool  # The tasks share a new process group.


class TaskFile(TypedDict):
    """A file that takes the place of one of a task's streams."""

    path: bytes
    truncate: bool


class TaskLaunch(TypedDict):
    """What a stepd needs to start one task."""

    rank: int
    argv: list[bytes]
    env: dict[bytes, bytes]  # laid over the step's
    cpus: tuple[int, ...]  # empty if the task is not pinned
    files: list[TaskFile | None]  # for its input, output and errors; None for the stepd's own
