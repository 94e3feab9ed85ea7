"""A subcommand's arguments. Every fault in them is an InputError."""

import argparse
from functools import partial
from typing import NoReturn

from covey.model.errors import InputError, unknown

# Without a width, argparse imports shutil and its compressors to ask for one.
_FORMATTER = partial(argparse.RawDescriptionHelpFormatter, width=80, max_help_position=28)


class Parser(argparse.ArgumentParser):
    """Has `--dir`. A subcommand that sets a default for `words` gets all that follows `--` there.

    One that sets a default for `passed` gets there all words that are not its own, for another program to read.
    """

    def __init__(self, name: str, text: str) -> None:
        description, heading, examples = text.partition("examples:")
        super().__init__(
            f"covey {name}",
            "%(prog)s [OPTION ...]",
            description,
            heading + examples,
            formatter_class=_FORMATTER,
            allow_abbrev=False,  # An abbreviation would break when a later version adds a flag.
        )
        self.add_argument("--dir", help="the run directory (default: under .covey, a new or the newest one)")

    def read(self, words: list[str]) -> argparse.Namespace:
        args = argparse.Namespace()
        if "--" in words and self.get_default("words") is not None:
            at = words.index("--")
            words, args.words = words[:at], words[at + 1 :]
        args, extra = self.parse_known_intermixed_args(words, args)
        if self.get_default("passed") is not None:
            args.passed, extra = extra, []
        if flag := next((word for word in extra if word.startswith("-")), None):
            flags = [each for action in self._actions for each in action.option_strings]
            self.error(unknown("option", flag.partition("=")[0], flags))
        if extra:
            self.error(f'unexpected argument "{extra[0]}"')
        if args.dir == "":
            self.error("--dir is empty")
        return args

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def parse_pairs(items: list[str]) -> dict[str, str]:
    pairs = {}
    for item in items:
        name, equals, value = item.partition("=")
        if not equals:
            raise InputError(f'expected NAME=VALUE, got "{item}"')
        pairs[name] = value
    return pairs


def split_commas(values: list[str]) -> list[str]:
    """The items of a flag that may be repeated, and may list several."""
    return [item.strip() for value in values for item in value.split(",")]
