"""Which MPI a program needs, and which launchers can start it as one world."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from covey.sites.pbs import is_pals

Family = Literal["", "Open MPI", "MPICH", "Intel MPI", "Cray MPICH"]

_TEXT = 8192  # bytes of a command or a script in which programs are looked for
_MPI4PY = """\
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(open("/proc/self/maps").read())"""


class Library(NamedTuple):
    family: Family = ""  # empty if it is not known
    pmix: bool = False  # whether it is linked to PMIx
    folder: str = ""  # where its own mpiexec would be
    sure: bool = False  # False if it is only of some program that the command mentions


class Mpiexec(NamedTuple):
    path: str
    family: Family


class Search(NamedTuple):
    """The variables that decide what is found. Probes are slow, so their answers are kept for each such set."""

    variables: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, env: Mapping[bytes, bytes]) -> "Search":
        names = (b"PATH", b"LD_LIBRARY_PATH", b"PYTHONPATH", b"MPI4PY_LIBMPI", b"MPI4PY_MPIABI", b"SLURM_CONF")
        return cls(tuple((name.decode(), os.fsdecode(env[name])) for name in names if name in env))

    @property
    def path(self) -> str:
        return dict(self.variables).get("PATH", os.defpath)

    def output_of(self, *words: str) -> str:
        env = {**os.environ, **dict(self.variables)}
        try:
            done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=30)
        except (OSError, subprocess.TimeoutExpired):
            return ""
        return os.fsdecode(done.stdout + done.stderr)


def library_of(words: Sequence[str], search: Search) -> Library:
    """The program need not be the first word: it may follow `env A=1` or `cd run &&`, or stand in a script."""
    first = _program(words[0], search)
    if first and (library := _library(first, search)).family:
        return library._replace(sure=True)
    mentioned = _words_in(" ".join(word[:_TEXT] for word in words[:32]))
    for word in mentioned[:32]:
        mentioned += _words_in(_script_text(_program(word, search) or word))
    programs = filter(None, (_program(word, search) for word in list(dict.fromkeys(mentioned))[:256]))
    # A Python beside an MPI program is likely to prepare its input, and no more.
    libraries = (_library(program, search) for program in sorted(programs, key=_is_python))
    return next((library for library in libraries if library.family), Library())


def _program(word: str, search: Search) -> str | None:
    found = shutil.which(word, path=search.path)
    return found and os.path.abspath(found)


def _words_in(text: str) -> list[str]:
    return re.findall(r"(?<![\w./+$-])[\w./][\w./+-]{0,999}", re.sub(r"(?m)^\s*#(?!!).*", "", text))


def _script_text(path: str) -> str:
    """A shell script's opening, or another script's #! line."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ""
    with open(path, "rb") as file:
        text = os.fsdecode(file.read(_TEXT))
    line = text.partition("\n")[0]
    return text if re.match(r"#!.*sh\b", line) or path.endswith(".sh") else line if line.startswith("#!") else ""


def _is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*t?", os.path.basename(program)))


@lru_cache(1024)
def _library(program: str, search: Search) -> Library:
    folder = os.path.dirname(program)
    if not _is_python(program):
        return _read_libraries(search.output_of("ldd", program))
    # mpi4py prefers an MPI that is installed in its own environment. Asking it takes much longer.
    beside = shutil.which("mpiexec", path=folder) if os.path.exists(f"{folder}/../pyvenv.cfg") else None
    if beside and not any(name.startswith("MPI4PY") for name, _ in search.variables):
        return Library(mpiexec_at(beside, search).family, False, folder)
    return _read_libraries(search.output_of(program, "-c", _MPI4PY))


def _read_libraries(listing: str) -> Library:
    match = re.search(r"(/\S*)/(libmpi(?:ch|_cray|_gnu|_intel|_nvidia|_amd|_aocc)?(?:_\d+)?)\.so\.(\d\d)", listing)
    if not match:
        return Library()
    folder, name, version = match.groups()
    family: Family = "MPICH"
    if version != "12":  # MPICH and its derivatives share that number.
        family = "Open MPI"
    elif "_" in name or folder.endswith("/lib-abi-mpich"):  # There it stands in for MPICH, under that one's name.
        family = "Cray MPICH"
    elif re.search("/(intel|oneapi|impi)[^/]*/(.*/)?mpi/|/impi/", f"{folder}/"):
        family = "Intel MPI"
    return Library(family, "/libpmix" in listing, re.sub(r"/lib(64)?(/release|/debug)?$", "/bin", folder))


@lru_cache(256)
def mpiexec_at(path: str, search: Search) -> Mpiexec:
    if is_pals(path):
        return Mpiexec(path, "Cray MPICH")
    said = search.output_of(path, "--version")
    marks: dict[str, Family] = {"Open ?(MPI|RTE)": "Open MPI", r"Intel\(R\) MPI": "Intel MPI", "HYDRA": "MPICH"}
    return Mpiexec(path, next((family for mark, family in marks.items() if re.search(mark, said)), ""))


@lru_cache(256)
def find_mpiexec(library: Library, search: Search) -> Mpiexec | None:
    """The first that suits the library. Failing that, the first of all."""
    folders = filter(None, [library.folder, *search.path.split(os.pathsep), os.path.dirname(sys.executable)])
    names = ("mpiexec", "mpiexec.openmpi", "mpiexec.mpich")
    found = [file for folder in folders for name in names if (file := shutil.which(name, path=folder))]
    candidates = (mpiexec_at(file, search) for file in found)
    suitable = next((mpiexec for mpiexec in candidates if agree(library.family, mpiexec.family)), None)
    return suitable or (mpiexec_at(found[0], search) if found else None)


def agree(one: Family, other: Family) -> bool:
    """Open MPI speaks PMIx to its launcher. All the others speak PMI."""
    return not one or not other or (one == "Open MPI") == (other == "Open MPI")


@lru_cache(16)
def srun_plugins(search: Search) -> list[str]:
    return search.output_of("srun", "--mpi=list").split()
