"""Checks a batch script, and turns its `#SBATCH` and `#PBS` lines into arguments for sbatch's grammar."""

import re
from collections.abc import Iterator

from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.parsing.grammar import Argument

MAX_SCRIPT_BYTES = 4 << 20
"""Slurm's default `max_script_size`."""

_BYTE_ORDER_MARKS = (b"\xef\xbb\xbf", b"\xff\xfe")
_FORBIDDEN = {b"\0": "a NUL byte", b"\r\n": r"DOS line breaks (\r\n); convert it with dos2unix"}

# A backslash protects any character but a blank, and `#` starts a comment even within an argument.
_TOKEN = re.compile(
    r"""
      \\(?P<escaped>\S?)
    | "(?P<double_quoted>(?:\\.|[^"\\])*)"
    | '(?P<single_quoted>(?:\\.|[^'\\])*)'
    | (?P<plain>[^\s\\"'\#]+)
    | (?P<gap>\s+|\#.*|\Z)
    | (?P<unmatched>.)
    """,
    re.ASCII | re.VERBOSE,
)

_PBS_OPTIONS = {
    "-N": "--job-name",
    "-o": "--output",
    "-e": "--error",
    "-J": "--array",
    "-t": "--array",
    "-d": "--chdir",
    "-q": "--partition",
    "-A": "--account",
    "-M": "--mail-user",
    "-m": "--mail-type",
}
_PBS_RESOURCES = {
    "walltime": "--time",
    "nodes": "--nodes",
    "select": "--nodes",
    "ppn": "--ntasks-per-node",
    "mem": "--mem",
}
_PBS_WITHOUT_EFFECT = ("-V", "-j", "-S", "-r", "-k")  # These change nothing under Slurm either.


def check_script(name: str, script: bytes) -> None:
    """Raise SlurmError if Slurm would refuse this file as a batch script."""
    if len(script) > MAX_SCRIPT_BYTES:
        raise SlurmError(f"Batch script is larger than the limit of {MAX_SCRIPT_BYTES >> 20} MiB", origin=name)
    if not script.strip():
        raise SlurmError("Batch script is empty!", origin=name)
    if not script.startswith(b"#!"):
        advice = "The first line must start with #! followed by the path to an interpreter"
        if script.startswith(_BYTE_ORDER_MARKS):
            advice += ", and not with a byte order mark"
        raise SlurmError(f"This does not look like a batch script. {advice}", origin=f"{name}:1")
    if b"\r" in script and b"\n" not in script:
        raise SlurmError(r"Batch script has \r for line breaks; convert it with mac2unix", origin=f"{name}:1")
    for forbidden, description in _FORBIDDEN.items():
        offset = script.find(forbidden)
        if offset >= 0:
            line_number = len(script[: offset + 1].splitlines())
            raise SlurmError(f"Batch script contains {description}", origin=f"{name}:{line_number}")


def read_directives(name: str, script: str) -> list[list[Argument]]:
    """Return the arguments in the script's `#SBATCH` lines, in one list for each component of the job."""
    components: list[list[Argument]] = [[]]
    for directive in _directives(name, script, "#SBATCH", "#SLURM"):
        for argument in directive:
            if argument.text.lower() in ("hetjob", "packjob"):
                components.append([])
            else:
                components[-1].append(argument)
    return components


def read_pbs_directives(name: str, script: str) -> list[Argument]:
    """Return sbatch's options for the script's `#PBS` lines, which Slurm reads too. Only the usual ones are known."""
    translated = []
    for directive in _directives(name, script, "#PBS"):
        remaining = iter(directive)
        for text, origin in remaining:
            flag, value = text[:2], text[2:]
            if not value and flag != "-V":
                value = next(remaining, Argument("")).text
            translated += [Argument(option, origin) for option in _translate_pbs(flag, value, origin)]
    return translated


def _translate_pbs(flag: str, value: str, origin: str) -> list[str]:
    """Return sbatch's options for one of qsub's."""
    if flag in _PBS_OPTIONS:
        return [f"{_PBS_OPTIONS[flag]}={value}"]
    if flag in _PBS_WITHOUT_EFFECT:
        return []
    if flag != "-l":
        raise SlurmError(f"covey does not support #PBS {flag}; use --ignore-pbs", origin=origin)
    options = []
    for item in re.split(r",|:(?=[a-z])", value):
        resource, _, amount = item.partition("=")
        if resource not in _PBS_RESOURCES:
            raise SlurmError(f"covey does not support #PBS -l {resource}; use --ignore-pbs", origin=origin)
        options.append(f"{_PBS_RESOURCES[resource]}={amount}")
    return options


def _directives(name: str, script: str, *prefixes: str) -> Iterator[list[Argument]]:
    """Yield the arguments of each line that starts with one of the prefixes, up to the script's first command."""
    for number, line in enumerate(script.split("\n"), 1):
        prefix = next((prefix for prefix in prefixes if line.startswith(prefix)), None)
        if prefix:
            origin = f"{name}:{number}"
            yield [Argument(text, origin) for text in _split(line.removeprefix(prefix), origin)]
        elif line.strip() and not line.lstrip().startswith("#"):
            return


def _split(line: str, origin: str) -> Iterator[str]:
    """Split a directive into arguments. As in Slurm, an empty argument ends the line."""
    argument = ""
    for token in _TOKEN.finditer(line.lstrip()):
        if token["unmatched"]:
            raise SlurmError(f"Unmatched `{token['unmatched']}` in [{line.strip()}]", origin=origin)
        if token["gap"] is None:
            quoted = token["double_quoted"] or token["single_quoted"] or ""
            argument += token["escaped"] or token["plain"] or re.sub(r"\\(.)", r"\1", quoted)
        elif argument:
            yield argument
            argument = ""
        else:
            return
