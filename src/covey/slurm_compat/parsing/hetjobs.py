"""The components of a hetjob (a heterogeneous job), which a lone colon separates on a command line.

An ordinary job is treated as a hetjob with one component.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from covey.slurm_compat.parsing.grammar import Grammar, Options, from_command_line

_FOR_WHOLE_JOB = (
    *("time", "begin", "deadline", "dependency", "hold", "array"),
    *("wrap", "wait", "parsable", "no-shell", "signal"),
)
_INHERITED = ("partition", "account", "qos", "job-name")


def read_components(grammar: Grammar, argv: Sequence[str], env: Mapping[str, str]) -> tuple[list[Options], list[str]]:
    """Return the options of each component, and the arguments that follow those of the last."""
    components = []
    remaining = from_command_line(argv)
    while True:
        options, remaining = grammar.read(remaining, env)
        components.append(options)
        if not remaining or remaining[0].text != ":":
            return components, [argument.text for argument in remaining]
        remaining = remaining[1:]


def propagate_options(components: list[Options]) -> None:
    """Copy options between the components of a job, in place.

    The components start and end together, so the first takes over the options that apply to the whole job. Each also
    inherits its name, partition, account and QOS from the one before it.
    """
    first = components[0]
    for previous, component in pairwise(components):
        for name in _FOR_WHOLE_JOB:
            if name in component and name not in first:
                first.put(name, component[name], component.origin(name))
        for name in _INHERITED:
            if name in previous and name not in component:
                component.put(name, previous[name], previous.origin(name))
