"""From the arguments of `run` and `submit` to the requests that submit their tasks."""

import os
from argparse import Namespace
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from covey.cli.args.planner import add_planning_flags, planning_flag
from covey.cli.parsing import Parser, parse_pairs, split_commas
from covey.client.environment import nesting_level, take_context
from covey.formats.sources import located
from covey.model.client_messages import DefineContext, Submit
from covey.model.errors import InputError
from covey.model.option_row import Form
from covey.model.options import OPTIONS, check_options, with_option
from covey.model.task_spec import Span, Submission, Template
from covey.model.units import parse_count
from covey.store.run_directory import RunConfig

# The flags of these forms may be repeated. Each function joins what they were given into one value.
_REPEATED: dict[Form, Callable[[list[str]], object]] = {
    "amounts": lambda values: parse_pairs(split_commas(values)),
    "list": split_commas,
    "variables": parse_pairs,
}


def add_task_flags(parser: Parser) -> None:
    forms = ("FILE", "[--array SPEC | --table FILE] -- PROGRAM [ARG ...]", "[--array SPEC | --table FILE] --shell LINE")
    parser.usage = "\n       ".join(f"%(prog)s [OPTION ...] {form}" for form in forms)
    parser.set_defaults(words=[])
    add = parser.add_argument_group("what to run").add_argument
    add("files", nargs="*", metavar="FILE", help="a list of commands, or a workflow (default: stdin)")
    add("--array", metavar="SPEC", help="a task for each {i} in 1-1000, 0-15:4 or 1,3,5-9%%2")
    add("--table", metavar="FILE", help="a task for each row of a CSV file, with {column}")
    add("--shell", metavar="LINE", help="the command, as a line for /bin/sh")
    add("--max-failures", metavar="N", help="start no more of these tasks once N have failed")
    add_planning_flags(parser)
    add = parser.add_argument_group("each task").add_argument
    for name, option in OPTIONS.items():
        action = "append" if option.form in _REPEATED else "store"
        add(f"--{name}", action=action, metavar=option.metavar, help=option.help)


def read_submission(args: Namespace, setup: RunConfig, after: Sequence[Span] = ()) -> tuple[DefineContext, Submit]:
    """All input is checked here, before there is a run to harm."""
    context = take_context()
    template = Template(context=context.key, level=nesting_level())
    for name, option in OPTIONS.items():
        if (value := getattr(args, name)) is not None:
            with located(f"--{name}"):
                if option.form in _REPEATED:
                    value = _REPEATED[option.form](value)
                template = with_option(template, name, value)
    check_options(template)
    with located("--max-failures"):
        max_failures = 0 if args.max_failures is None else parse_count(args.max_failures, 1)
    # A dependency may yet make the directory, and one with a placeholder differs from task to task.
    if args.cwd and "{" not in args.cwd and not after and not os.path.isdir(args.cwd):
        raise InputError(f'--cwd: there is no directory "{args.cwd}"')
    counted = tuple((first, end - first) for first, end in after)
    tasks = [replace(each, after=each.after + counted) for each in _read_tasks(args, template, setup)]
    return DefineContext(context), Submit(tasks, max_failures)


def _read_tasks(args: Namespace, template: Template, setup: RunConfig) -> list[Submission]:
    has_command = bool(args.words) or args.shell is not None
    if args.words and args.shell is not None:
        raise InputError("give the command after -- or with --shell, not both")
    if args.files and has_command:
        raise InputError(f'"{args.files[0]}" stands beside a command; give a file or a command, not both')
    flag = planning_flag(args)
    if has_command and flag:
        raise InputError(f"{flag} is for a FILE, which is planned; leave it out")
    if has_command:
        from covey.formats.inline_command import read_line

        return read_line(template, words=args.words, shell=args.shell, array=args.array, table=args.table)
    if args.array is not None or args.table is not None:
        raise InputError("--array and --table need a command; put it after --, or give it with --shell")
    if len(args.files) > 1:
        raise InputError(f"expected one file, got {len(args.files)}; to run a program, put it after --")
    if not args.files and os.isatty(0):
        raise InputError("nothing to run; name a file, pipe commands in, or put a program after --")
    from covey.formats.detect import read_file

    read = read_file(args.files[0] if args.files else "-", template, whole=flag is not None)
    if isinstance(read, list):
        return read
    from covey.cli.plans import plan_to_run

    return plan_to_run(read, args, template, setup)
