"""A subcommand's arguments. Every fault in them is an InputError."""

import argparse
import os
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NoReturn

from covey.model.errors import InputError, unknown

# Without a width, argparse imports shutil and its compressors to ask for one.
_FORMATTER = partial(argparse.RawDescriptionHelpFormatter, width=80, max_help_position=28)


class Parser(argparse.ArgumentParser):
    """Has `--dir`. A subcommand that sets a default for `words` gets all that follows `--` there.

    One that sets a default for `passes` gets in `passed` the words for another program: options that are not its own,
    and all from the first argument on. `passes(option)` tells whether the next word is that option's value.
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
        if passes := self.get_default("passes"):
            words, args.passed = self._sort_out(words, passes)
        args, extra = self.parse_known_intermixed_args(words, args)
        if flag := next((word for word in extra if word.startswith("-")), None):
            flags = [each for action in self._actions for each in action.option_strings]
            self.error(unknown("option", flag.partition("=")[0], flags))
        if extra:
            hint = f"; name a run with --dir {extra[0]}" if os.path.isdir(extra[0]) else ""
            self.error(f'unexpected argument "{extra[0]}"{hint}')
        if args.dir == "":
            self.error("--dir is empty")
        return args

    def _sort_out(self, words: list[str], passes: Callable[[str], bool]) -> tuple[list[str], list[str]]:
        own, others, rest = list[str](), list[str](), iter(words)
        flags = {flag: action for action in self._actions for flag in action.option_strings}
        for word in rest:
            if word[:1] != "-" or word == "--":
                others += [word, *rest]
            elif action := flags.get(word.partition("=")[0]) or flags.get(word[:2]):
                own += [word, *islice(rest, word in flags and action.nargs != 0)]
            else:
                others += [word, *islice(rest, passes(word))]
        return own, others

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
