"""The table of task options. model/options.py derives from it all that depends on an option.

A new option needs a field in model/task_spec.py, a row here, and the code that acts on it.
"""

import re
from functools import partial

from covey.model import limits
from covey.model import option_parsers as parsers
from covey.model import option_row as row
from covey.model.option_row import Option, Part, Way
from covey.model.start_conditions import parse_time
from covey.model.task_spec import GPU
from covey.model.units import parse_count, parse_duration, parse_number, parse_size, show_duration, show_size


def _show_signal(warning: tuple[int, float]) -> str:
    import signal

    number, seconds = warning
    return f"{signal.Signals(number).name.removeprefix('SIG')}@{show_duration(seconds)}"


def _show_resources(resources: tuple[tuple[str, int], ...]) -> str:
    return ", ".join(f"{name}={amount}" for name, amount in resources if not name.startswith("%"))


def _show_bytes(value: bytes) -> str:
    """Return a value as one line, without the password that a URL may hold."""
    return re.sub(r"//[^/\s]*@", "//", value.decode(errors="replace")).replace("\n", "; ")


_parse_positive = partial(parse_count, least=1)
_show_number = "{:g}".format
_NOT_FOR_THREADS: dict[Way, str] = {"threads": 'each copy of a task is a process, so it cannot have executor="thread"'}
COPY_IS_ON_ONE_NODE = "a copy runs on a part of one node, so it cannot have nodes, nor ranks in a group"

_ROWS = [
    Option(
        name="cores",
        part="needs",
        parse=_parse_positive,
        form="integer",
        metavar="N",
        help="cores for each rank (default: 1)",
        manual="The number of cores for each rank. The default is 1. The task is pinned to them, within one NUMA "
        "domain where possible, and `OMP_NUM_THREADS` is set to their number.",
        merge=row.largest,
    ),
    Option(
        name="gpus",
        part="needs",
        parse=parsers.parse_gpus,
        form="number",
        metavar="N",
        help="GPUs for each rank: whole, or a fraction of one",
        manual="The GPUs for each rank: a whole number, or a fraction such as `0.25` to share one. The task sees "
        "only its own devices.",
        show=lambda thousandths: _show_number(thousandths / GPU),
        merge=row.largest,
    ),
    Option(
        name="memory",
        part="needs",
        parse=parse_size,
        form="text",
        metavar="SIZE",
        help="memory for each rank, such as 4G; enforced",
        manual="The memory for each rank. covey books it, and stops a task that uses more. For a task on a thread, "
        "it is booked but not enforced.",
        show=show_size,
        merge=row.largest,
    ),
    Option(
        name="ranks",
        part="needs",
        parse=_parse_positive,
        form="integer",
        metavar="N",
        help="run as an MPI program with this many ranks",
        manual="Runs the task as an MPI program with this many ranks.",
        refused_for={
            "groups": COPY_IS_ON_ONE_NODE,
            "threads": 'the ranks of an MPI task are processes, so it cannot have executor="thread"',
            "volunteers": "volunteers run no MPI tasks, so a task for their site cannot have ranks",
        },
        merge=None,
        splits="workers",
        hashed=True,
    ),
    Option(
        name="mpi",
        parse=parsers.parse_mpi,
        form="text",
        metavar="KIND",
        help="what starts its ranks: none (as torchrun does), mpiexec or srun",
        manual="How the task's `ranks` are started. With `none` they need no MPI, and find each other by the variables "
        "that torchrun sets. `mpiexec`, `srun` or `srun:PLUGIN` chooses an MPI launcher. "
        "Without `ranks`, it has no effect.",
        merge=row.first,
        splits="workers",
        hashed=True,
    ),
    Option(
        name="nodes",
        part="needs",
        parse=_parse_positive,
        form="integer",
        metavar="N",
        help="whole nodes",
        manual="Gives the task this many whole nodes.",
        refused_for={
            "replicated tasks": COPY_IS_ON_ONE_NODE,
            "volunteers": "volunteers lend no whole nodes, so a task for their site cannot have nodes",
        },
        merge=None,
    ),
    Option(
        name="resources",
        part="needs",
        parse=parsers.parse_resources,
        form="amounts",
        metavar="NAME=N",
        help="its share of --total-resources, such as licence=1",
        manual="The amounts of the run's named resources that the task holds while it runs, such as `licence=1`.",
        show=_show_resources,
        merge=row.largest_of_each,
    ),
    Option(
        name="site",
        part="needs",
        parse=parsers.parse_text,
        form="text",
        metavar="NAME",
        help="run only on the nodes of this site",
        manual="Runs the task only on the nodes of this site.",
        merge=row.first,
    ),
    Option(
        name="retries",
        parse=parse_count,
        form="integer",
        metavar="N",
        help="more attempts after a failure (default: 0)",
        manual="The number of further attempts after a failure. The default is 0.",
        merge=row.largest,
    ),
    Option(
        name="timeout",
        parse=parse_duration,
        form="text",
        metavar="TIME",
        help="stop an attempt after 90s, 2h, 1:30:00 or the like",
        manual="Stops an attempt that runs for longer than this.",
        show=show_duration,
        merge=row.sum_of_limits,
    ),
    Option(
        name="stall",
        parse=parse_duration,
        form="text",
        metavar="TIME",
        help="stop an attempt that prints nothing for this long",
        manual="Stops an attempt that, for this long, neither prints nor calls `covey.current().progress()`.",
        show=show_duration,
        merge=row.sum_of_limits,
    ),
    Option(
        name="estimate",
        parse=parse_duration,
        form="text",
        metavar="TIME",
        help="how long it should take, for backfill",
        manual="The expected duration. A task that will end in time may start ahead of a larger one that is waiting "
        "for its cores.",
        show=show_duration,
        merge=row.sum_of_known,
    ),
    Option(
        name="signal",
        parse=parsers.parse_signal,
        form="text",
        metavar="NAME@TIME",
        help="warn it so long before its time is up, as in USR1@60",
        manual="Warns the task before it reaches its `timeout` or the end of its allocation. `USR1@60` sends SIGUSR1 "
        "60 seconds before.",
        show=_show_signal,
        refused_for={"threads": 'threads share their signals, so signal cannot go with executor="thread"'},
        merge=None,
    ),
    Option(
        name="priority",
        parse=parse_number,
        form="number",
        metavar="N",
        help="higher starts first (default: 0)",
        manual="Tasks with a higher priority start first. The default is 0.",
        show=_show_number,
        merge=row.largest,
    ),
    Option(
        name="name",
        parse=parsers.parse_text,
        form="text",
        metavar="TEXT",
        help="what to call it in listings",
        manual="The name under which listings show the task.",
        has_placeholders=True,
        show=None,  # It is in the heading.
        merge=row.first,
    ),
    Option(
        name="key",
        parse=parsers.parse_key,
        form="text",
        metavar="TEXT",
        help="if the run has a task with this key, use that one",
        manual="Names one task within its run. Submitting the same key again gives that task, whatever the function, "
        "command or arguments.",
        merge=None,
    ),
    Option(
        name="tags",
        parse=parsers.parse_tags,
        form="list",
        metavar="TAG",
        help="labels, separated by commas",
        manual="Labels by which listings and policies can select the task.",
        show=",".join,
        merge=row.first,
    ),
    Option(
        name="env",
        parse=parsers.parse_variables,
        adds_up=True,
        form="variables",
        metavar="NAME=VALUE",
        help="set a variable; repeats",
        manual="Variables to set on top of the submitter's environment.",
        has_placeholders=True,
        show=None,  # It may hold passwords.
        merge=row.from_command_line,
        splits="batches",
        hashed=True,
        runs_code=True,
    ),
    Option(
        name="cwd",
        parse=parsers.to_bytes,
        form="path",
        metavar="DIR",
        help="where it starts (default: here)",
        manual="The directory in which the task starts, relative to the submitter's. On a volunteer, a task always "
        "starts in a temporary directory.",
        has_placeholders=True,
        show=None,  # A client sets it by itself when its program changes directory.
        merge=row.unset,
        splits="batches",
        hashed=True,
        private=True,
        runs_code=True,
    ),
    Option(
        name="shell",
        parse=parsers.parse_text,
        form="text",
        metavar="SHELL",
        help="the shell for its line, such as zsh or 'bash -l'",
        manual="The shell that runs a command's line, with any options, as in `bash -l`. By default a line that is "
        "[written for bash](task-files.md#which-shell-runs-a-line) gets bash, and any other `/bin/sh`.",
        no_effect_on=("functions",),
        merge=row.first,
    ),
    Option(
        name="strict",
        parse=parsers.parse_switch,
        form="switch",
        metavar="",
        help="fail a shell line as soon as any command in it fails",
        manual="Runs a shell line in bash, or in its `shell`, with `errexit`, `nounset` and `pipefail`. It then fails "
        "as soon as a command in it fails, or it reads a variable that is not set.",
        show=lambda strict: str(strict).lower(),
        no_effect_on=("functions",),
        merge=row.first,
    ),
    Option(
        name="setup",
        part="software",
        parse=parsers.parse_lines,
        form="lines",
        metavar="LINE",
        help="run once on each node, such as 'module load gcc'; repeats",
        manual="Lines for bash that each node runs once, such as `module load gcc`. The task gets the variables, "
        "limits and umask that they leave.",
        show=_show_bytes,
        merge=None,
        splits="workers",
        hashed=True,
        runs_code=True,
    ),
    Option(
        name="python",
        part="software",
        parse=parsers.parse_name_or_path,
        form="path",
        metavar="PATH",
        help="another interpreter or virtual environment",
        manual="Another interpreter or virtual environment, with its own packages. Functions run in it, and commands "
        "find it first on their PATH.",
        show=_show_bytes,
        refused_for={"volunteers": "volunteers lack your software, so a task for their site cannot have python"},
        merge=None,
        splits="workers",
        hashed=True,
        runs_code=True,
    ),
    Option(
        name="conda",
        part="software",
        parse=parsers.parse_name_or_path,
        form="path",
        metavar="ENV",
        help="a conda environment: its name, prefix or file",
        manual="A conda environment: its name, its prefix, or an environment file, which is built once.",
        show=_show_bytes,
        refused_for={"volunteers": "volunteers lack your software, so a task for their site cannot have conda"},
        merge=None,
        splits="workers",
        hashed=True,
        runs_code=True,
    ),
    Option(
        name="container",
        part="software",
        parse=parsers.parse_name_or_path,
        form="path",
        metavar="IMAGE",
        help="an Apptainer image: a file or a URL",
        manual="An image for Apptainer or Singularity: a file, or a URL, which is pulled once.",
        show=_show_bytes,
        refused_for={"volunteers": "volunteers lack your software, so a task for their site cannot have container"},
        merge=None,
        splits="workers",
        hashed=True,
        runs_code=True,
    ),
    Option(
        name="executor",
        parse=parsers.parse_executor,
        form="text",
        metavar="KIND",
        help="process or thread; a command is always a process",
        manual="Either `process`, which is the default, or `thread`. Functions on threads share one process, and so "
        "can share one loaded model.",
        no_effect_on=("commands",),
        merge=row.first,
        splits="workers",
    ),
    Option(
        name="keep",
        parse=parsers.parse_switch,
        form="switch",
        metavar="BOOL",
        help="false holds a function's result on its node only",
        manual="With `False`, a function's result is held on its node and not in the run directory. It is freed when "
        "nothing refers to it, and made again if it is lost.",
        show=lambda keep: str(keep).lower(),
        refused_for={
            "tasks with ranks": "the ranks' results are gathered in the run directory, so it cannot have keep=False",
            "replicated tasks": "the copies' results are judged in the run directory, so it cannot have keep=False",
            "volunteers": "a volunteer holds no result for others, so a task for their site cannot have keep=False",
        },
        no_effect_on=("commands",),
        merge=row.first,
    ),
    Option(
        name="replicas",
        part="replication",
        parse=partial(parse_count, least=1, most=limits.REPLICAS),
        form="integer",
        metavar="N",
        help="run it on this many nodes at once; the first result wins",
        manual="Runs this many copies of the task at once, on different nodes.",
        refused_for=_NOT_FOR_THREADS,
        merge=None,
    ),
    Option(
        name="quorum",
        part="replication",
        parse=partial(parse_count, least=1, most=limits.REPLICAS),
        form="integer",
        metavar="N",
        help="replicas whose results must agree (default: 1)",
        manual="The number of copies whose results must agree. The default is 1, so the first result wins.",
        refused_for=_NOT_FOR_THREADS,
        merge=None,
    ),
    Option(
        name="spares",
        part="replication",
        parse=partial(parse_count, least=0, most=limits.GROUP_COPIES),
        form="integer",
        metavar="N",
        help="warm processes that wait to replace those of a group",
        manual="The number of extra processes that wait to replace those of a group.",
        refused_for=_NOT_FOR_THREADS,
        merge=None,
    ),
    Option(
        name="threshold",
        part="replication",
        parse=parsers.parse_fraction,
        form="number",
        metavar="SCORE",
        help="keep copies off hosts that score less, from 0 to 1",
        manual="Keeps copies off hosts whose score is below this number, which is from 0 to 1.",
        refused_for=_NOT_FOR_THREADS,
        merge=None,
    ),
    Option(
        name="size",
        part="replication",
        parse=partial(parse_count, least=1, most=limits.GROUP_COPIES),
        form="integer",
        metavar="N",
        help="run it as a group of processes that share a dataspace",
        manual="Runs the task as a group of this many processes, which share a dataspace.",
        refused_for=_NOT_FOR_THREADS,
        merge=None,
    ),
    Option(
        name="begin",
        part="when",
        parse=parse_time,
        form="text",
        metavar="TIME",
        help="start no sooner: a date, or a delay such as 2h",
        manual="The earliest time at which the task may start.",
        show=None,  # The start conditions are described together, with times of day.
        merge=row.first,
    ),
    Option(
        name="deadline",
        part="when",
        parse=parse_time,
        form="text",
        metavar="TIME",
        help="fail unless it has ended by then",
        manual="The time by which the task must have ended, or else it fails.",
        show=None,
        merge=row.first,
    ),
]

OPTIONS: dict[str, Option] = {option.name: option for option in _ROWS}
"""Every option by its name, in the order of `--help`."""

NOT_OPTIONS: dict[Part, tuple[str, ...]] = {
    "": (
        "work",
        "context",
        "collect",
        "bulk",
        "level",
        "halts_on_failure",
        "forecast",
        "reused",
        "copy_of",
        "plain",
        "ambient",
    ),
    "needs": (
        "avoid",
        "spread",
        "seconds",
        "parts",
        "only",
        "waits_for_peers",
        "role",
        "is_caller",
        "gpu_types",
        "software",
        "is_function",
    ),
    "software": ("folder", "digest"),
    "when": ("clauses", "held", "wait_if_unsatisfiable"),
    "replication": (),
}
"""The fields of a Template and of its parts that covey sets by itself. A test requires every other to have a row."""
