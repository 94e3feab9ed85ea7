"""The parts of a heterogeneous job or step, which a lone colon separates."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from covey.slurm_compat.parsing.options import Grammar, Options, typed

_WHOLE = ("time", "begin", "deadline", "dependency", "hold", "array", "wrap", "wait", "parsable", "no-shell", "signal")
_SHARED = ("partition", "account", "qos", "job-name")


def read_parts(grammar: Grammar, words: Sequence[str], env: Mapping[str, str]) -> tuple[list[Options], list[str]]:
    """The options of each, and the words that follow the last."""
    parts, rest = [], typed(words)
    while True:
        options, rest = grammar.read(rest, env)
        parts.append(options)
        if not rest or rest[0][0] != ":":
            return parts, [word for word, _ in rest]
        rest = rest[1:]


def join_parts(parts: list[Options]) -> None:
    """The parts start and end together. So the first takes over the options that are for the whole job."""
    first = parts[0]
    for before, part in pairwise(parts):
        for name in part.keys() - first.keys():
            if name in _WHOLE:
                first.put(name, part[name], part.where[name])
        for name in before.keys() - part.keys():
            if name in _SHARED:
                part.put(name, before[name], before.where[name])
