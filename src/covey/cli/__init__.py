"""The command line.

A subcommand is a line in SUBCOMMANDS and a module of that name in `subcommands`, which has `configure(parser)` and
`perform(args) -> exit status`. The module's docstring is its `--help`: a description, and then "examples:".
Start-up counts in every short run, so only the module that was asked for is imported.
"""

import gc
import os
import signal
import sys
from importlib import import_module

from covey.cli.parsing import Parser
from covey.cli.terminal import say
from covey.model.errors import InputError, RunError, unknown

SUBCOMMANDS = {
    "run": "run a file of tasks, an array or a table",
    "sbatch": "run Slurm scripts unchanged",
    "plan": "say what a workflow would run, and what it would reuse",
    "resume": "go on with a run that has stopped, and retry what failed",
    "start": "start a run that waits for tasks",
    "submit": "add tasks to a live run",
    "wait": "wait until tasks have ended",
    "cancel": "cancel waiting and running tasks",
    "update": "change what waiting tasks wait for",
    "stop": "stop a live run",
    "pilot": "add, list or cancel a run's pilots",
    "doctor": "try out a cluster, and say what to change",
    "ticket": "make or revoke a ticket for volunteers",
    "join": "lend this machine to a run, by ticket",
    "space": "use a group's dataspace from a program in any language",
    "status": "count a run's tasks and list its nodes, or watch it",
    "tasks": "list tasks",
    "logs": "print what tasks have written",
    "why": "tell why a task waits, or how its attempts went",
    "report": "write a report of a run, as one HTML file",
    "simulate": "predict a run on other nodes, or under other policies",
    "mcp": "serve a run to an AI assistant",
    "completion": "print a script that completes commands in a shell",
}

_HELP = """\
usage: covey COMMAND [OPTION ...]

Run very many commands and MPI programs through a tree of small schedulers.

commands:
{subcommands}

examples:
  covey run commands.txt
  covey run --array 1-1000 -- ./sim {{i}}
  covey logs 17

`covey COMMAND --help` describes a command, and `covey --version` prints the
version."""


def main() -> int:
    gc.set_threshold(100_000)  # Imports and input make many objects, and little garbage.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    # If a standard stream is closed, the line to the root would take its number, and get what was meant for it.
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)
    try:
        return _dispatch(*sys.argv[1:])
    except (InputError, RunError) as error:
        say(f"covey: {error}")
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`: the reader has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except OSError as error:
        say(f"covey: {error}")
        return 2
    finally:
        gc.freeze()  # Or Python would search them all on its way out.


def _dispatch(name: str | None = None, *words: str) -> int:
    if name in SUBCOMMANDS:
        module = import_module(f"covey.cli.subcommands.{name}")
        parser = Parser(name, module.__doc__ or "")
        module.configure(parser)
        status: int = module.perform(parser.read(list(words)))
        return status
    overview = _HELP.format(subcommands="\n".join(f"  {key:<12}{text}" for key, text in SUBCOMMANDS.items()))
    if name is None:
        say(overview)
        return 2
    if name == "help" and words:
        return _dispatch(words[0], "--help")
    if name in ("-h", "--help", "help"):
        print(overview, flush=True)
    elif name == "--version":
        from importlib.metadata import version

        print(f"covey {version('covey')}", flush=True)
    elif name.startswith("-"):
        raise InputError(f"options follow the command, as in `covey status --dir DIR`; got {name} first")
    else:
        raise InputError(unknown("command", name, SUBCOMMANDS))
    return 0
