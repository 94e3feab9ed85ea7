"""Defines the arguments of `covey run` and `covey submit` that describe tasks, and turns them into requests."""

import os
import re
from argparse import Namespace
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from covey.cli.args.planner import add_planning_flags, first_planning_flag
from covey.cli.parsing import Parser, parse_pairs, split_commas
from covey.cli.terminal import STDIN
from covey.client.environment import nesting_level, take_context
from covey.formats.text_input import located
from covey.model.client_messages import DefineContext, Submit
from covey.model.errors import InputError
from covey.model.option_row import Form
from covey.model.options import OPTIONS, SOFTWARE_OPTIONS, check_options, with_option
from covey.model.task_spec import Span, Submission, Template
from covey.model.units import parse_count
from covey.store.run_directory import RunConfig

# The flags of these forms may be repeated. Each function joins what they were given into one value.
_REPEATED: dict[Form, Callable[[list[str]], object]] = {
    "amounts": lambda values: parse_pairs(split_commas(values)),
    "list": split_commas,
    "lines": list,
    "variables": parse_pairs,
}


def add_task_flags(parser: Parser) -> None:
    forms = ("FILE", "[--array SPEC | --table FILE] -- PROGRAM [ARG ...]", "[--array SPEC | --table FILE] --shell LINE")
    parser.usage = "\n       ".join(f"%(prog)s [OPTION ...] {form}" for form in forms)
    parser.accept_trailing_arguments()
    add = parser.add_argument_group("what to run").add_argument
    add(
        "files",
        nargs="*",
        metavar="FILE",
        help="a list of commands, or a workflow (default: stdin)",
    )
    add("--array", metavar="SPEC", help="a task for each {i} in 1-1000, 0-15:4 or 1,3,5-9%%2")
    add("--table", metavar="FILE", help="a task for each row of a CSV file, with {column}")
    add(
        "--shell",
        action="append",
        metavar="LINE",
        help="the command, as a shell line; beside a FILE or before another --shell, the shell to use",
    )
    add("--max-failures", metavar="N", help="start no more of these tasks once N have failed")
    add_planning_flags(parser)
    add_option_flags(parser, "each task", without="shell")


def add_option_flags(parser: Parser, title: str, without: str = "") -> None:
    add = parser.add_argument_group(title).add_argument
    for name, option in OPTIONS.items():
        if not option.metavar:
            add(f"--{name}", action="store_true", default=None, help=option.help)
        elif name != without:
            action = "append" if option.form in _REPEATED else "store"
            add(f"--{name}", action=action, metavar=option.metavar, help=option.help)


def read_submission(args: Namespace, config: RunConfig, after: Sequence[Span] = ()) -> tuple[DefineContext, Submit]:
    """Return the requests that submit the tasks, each after those in `after`.

    All input is checked here, before there is a run to harm.
    """
    _tell_line_from_shell(args)
    context = take_context()
    template = read_options(args, Template(context=context.key, level=nesting_level()))
    with located("--max-failures"):
        max_failures = 0 if args.max_failures is None else parse_count(args.max_failures, 1)
    # A dependency may yet make the directory, and one with a placeholder differs from task to task.
    if args.cwd and "{" not in args.cwd and not after and not os.path.isdir(args.cwd):
        raise InputError(f'--cwd: there is no directory "{args.cwd}"')
    if args.trailing or args.line is not None:
        submissions = _read_command(args, template)
    else:
        submissions = _read_task_file(args, template, config)
    _require_unique_keys(submissions)
    firsts_and_counts = tuple((first, end - first) for first, end in after)
    submissions = [replace(submission, after=submission.after + firsts_and_counts) for submission in submissions]
    return DefineContext(context), Submit(submissions, max_failures)


def _tell_line_from_shell(args: Namespace) -> None:
    """Put the command that `--shell` gives in `args.line`, and leave the option of that name in `args.shell`."""
    values = list(args.shell or ())
    args.line = None if args.files or not values else values.pop()
    args.shell = values.pop() if values else None
    if values:
        raise InputError("--shell is given too often; give it once for the shell, and then once for the line")
    if args.shell is not None and not re.fullmatch(r"\S*sh[0-9]*(?: +[-+].*)?", args.shell):
        if args.files:
            raise InputError(f'"{args.files[0]}" stands beside a command; give a file or a command, not both')
        raise InputError(f'--shell: "{args.shell}" is no shell; give one line, with `;` between its commands')


def _require_unique_keys(submissions: list[Submission]) -> None:
    counts: dict[str, int] = {}
    for submission in submissions:
        if key := submission.template.key:
            counts[key] = counts.get(key, 0) + submission.count
            if counts[key] > 1:
                raise InputError(f'a key names one task, and several have the key "{key}"; submit them one by one')


def read_options(args: Namespace, template: Template) -> Template:
    """Return the template with the task options that the flags set."""
    for name, option in OPTIONS.items():
        value = getattr(args, name)
        if value is None:
            continue
        with located(f"--{name}"):
            if join := _REPEATED.get(option.form):
                value = join(value)
            template = with_option(template, name, value)
    check_options(template)
    if any(getattr(args, name) is not None for name in SOFTWARE_OPTIONS):
        from covey.files.software_identity import identify_software

        template = identify_software(template)
    return template


def _read_command(args: Namespace, template: Template) -> list[Submission]:
    """Return the tasks of a command that is given after `--` or with `--shell`."""
    if args.trailing and args.line is not None:
        raise InputError("give the command after -- or with --shell, not both")
    if args.files:
        raise InputError(f'"{args.files[0]}" stands beside a command; give a file or a command, not both')
    if flag := first_planning_flag(args):
        raise InputError(f"{flag} is for a FILE, which is planned; leave it out")
    from covey.formats.inline_command import read_inline_command

    return read_inline_command(template, words=args.trailing, shell=args.line, array=args.array, table=args.table)


def _read_task_file(args: Namespace, template: Template, config: RunConfig) -> list[Submission]:
    """Return the tasks of the named file or of stdin. A workflow is planned first."""
    if args.array is not None or args.table is not None:
        raise InputError("--array and --table need a command; put it after --, or give it with --shell")
    if len(args.files) > 1:
        raise InputError(f"expected one file, got {len(args.files)}; to run a program, put it after --")
    if not args.files and os.isatty(STDIN):
        raise InputError("nothing to run; name a file, pipe commands in, or put a program after --")
    from covey.formats.detect_format import read_file

    path = args.files[0] if args.files else "-"
    submissions_or_workflow = read_file(path, template, whole=first_planning_flag(args) is not None)
    if isinstance(submissions_or_workflow, list):
        return submissions_or_workflow
    from covey.cli.workflow_planning import plan_to_run

    return plan_to_run(submissions_or_workflow, args, template, config)
