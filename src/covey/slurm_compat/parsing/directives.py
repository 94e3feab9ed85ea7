"""A batch script's `#SBATCH` lines, as words."""

import re
from collections.abc import Iterator

from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.parsing.options import Word

SCRIPT_BYTES = 4 << 20
"""Slurm's default `max_script_size`."""

# A backslash protects any character but a blank, and `#` starts a comment even within a word.
_PIECE = re.compile(r"""\\(\S?)|"((?:\\.|[^"\\])*)"|'((?:\\.|[^'\\])*)'|([^\s\\"'#]+)|(\s+|#.*|\Z)|(.)""", re.ASCII)
_PBS = {"-N": "--job-name", "-o": "--output", "-e": "--error", "-J": "--array", "-t": "--array", "-d": "--chdir"}
_PBS_NOTED = {"-q": "--partition", "-A": "--account", "-M": "--mail-user", "-m": "--mail-type"}
_PBS_RESOURCES = {"walltime": "--time", "nodes": "--nodes", "select": "--nodes", "ppn": "--ntasks-per-node"}


def check_script(name: str, data: bytes) -> None:
    if len(data) > SCRIPT_BYTES:
        raise SlurmError(f"Batch script is larger than the limit of {SCRIPT_BYTES >> 20} MiB", 1, name)
    if not data.strip():
        raise SlurmError("Batch script is empty!", 1, name)
    if not data.startswith(b"#!"):
        mark = ", and not with a byte order mark" if data.startswith((b"\xef\xbb\xbf", b"\xff\xfe")) else ""
        advice = f"The first line must start with #! followed by the path to an interpreter{mark}"
        raise SlurmError(f"This does not look like a batch script. {advice}", 1, f"{name}:1")
    if b"\r" in data and b"\n" not in data:
        raise SlurmError(r"Batch script has \r for line breaks; convert it with mac2unix", 1, f"{name}:1")
    for bad, what in (b"\0", "a NUL byte"), (b"\r\n", r"DOS line breaks (\r\n); convert it with dos2unix"):
        if (at := data.find(bad)) >= 0:
            raise SlurmError(f"Batch script contains {what}", 1, f"{name}:{len(data[: at + 1].splitlines())}")


def read_directives(name: str, text: str) -> list[list[Word]]:
    """Those of each part of the job."""
    parts: list[list[Word]] = [[]]
    for word, where in [item for line in _lines(name, text, "#SBATCH", "#SLURM") for item in line]:
        if word.lower() in ("hetjob", "packjob"):
            parts.append([])
        else:
            parts[-1].append((word, where))
    return parts


def read_pbs(name: str, text: str) -> list[Word]:
    """sbatch takes `#PBS` lines too. These are its options for the usual ones."""
    found = []
    for line in _lines(name, text, "#PBS"):
        words = iter(line)
        for word, where in words:
            flag, value = word[:2], "" if word == "-V" else word[2:] or next(words, ("", ""))[0]
            if option := _PBS.get(flag) or _PBS_NOTED.get(flag):
                found.append((f"{option}={value}", where))
            elif flag == "-l":
                found += [(_pbs_resource(item, where), where) for item in re.split(r",|:(?=[a-z])", value)]
            elif flag not in ("-V", "-j", "-S", "-r", "-k"):  # These change nothing under Slurm either.
                raise SlurmError(f"covey does not support #PBS {flag}; use --ignore-pbs", 1, where)
    return found


def _pbs_resource(item: str, where: str) -> str:
    key, _, value = item.partition("=")
    if option := "--mem" if key == "mem" else _PBS_RESOURCES.get(key):
        return f"{option}={value}"
    raise SlurmError(f"covey does not support #PBS -l {key}; use --ignore-pbs", 1, where)


def _lines(name: str, text: str, *prefixes: str) -> Iterator[list[Word]]:
    for number, line in enumerate(text.split("\n"), 1):
        if prefix := next(filter(line.startswith, prefixes), None):
            yield [(word, f"{name}:{number}") for word in _words(line[len(prefix) :], f"{name}:{number}")]
        elif line.strip()[:1] not in ("", "#"):
            return


def _words(line: str, where: str) -> Iterator[str]:
    word = ""
    for escaped, double, single, plain, gap, stray in (piece.groups() for piece in _PIECE.finditer(line.lstrip())):
        if stray:
            raise SlurmError(f"Unmatched `{stray}` in [{line.strip()}]", 1, where)
        if gap is None:
            word += escaped or plain or re.sub(r"\\(.)", r"\1", double or single or "")
        elif not word:
            return
        else:
            yield word
            word = ""
