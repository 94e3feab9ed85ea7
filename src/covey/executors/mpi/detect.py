"""Finds out which MPI library a program needs, and which mpiexec can start it as one world.

Doing so runs other programs, such as ldd, which is slow. So each answer is remembered for the life of the process.
"""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from covey.sites.batch_support.mpi_support import PALS_VERSION, Family, is_pals

# A command may be huge, so the search for the programs that it mentions is bounded.
_MOST_BYTES = 8192  # of one argument or script
_MOST_WORDS = 32  # of a command, and of those that may name a script
_MOST_PROGRAMS = 256

_PROBE_TIMEOUT = 30
_SEARCH_VARIABLES = (b"PATH", b"LD_LIBRARY_PATH", b"PYTHONPATH", b"MPI4PY_LIBMPI", b"MPI4PY_MPIABI", b"SLURM_CONF")
_CONTAINER_VARIABLES = (b"APPTAINER", b"SINGULARITY")
_LIST_MPI4PY_LIBRARIES = """\
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(open("/proc/self/maps").read())"""
_LIST_IN_CONTAINER = """\
command -v mpiexec && command -v taskset && echo has mpiexec
for word; do
    path=$(command -v -- "$word") && case ${path##*/} in python | python[0-9]*) "$path" -c "$0";; *) ldd "$path";; esac
done"""
_LIBMPI = r"(/\S*)/(libmpi(?:ch|_cray|_gnu|_intel|_nvidia|_amd|_aocc)?(?:_\d+)?)\.so\.(\d\d)"
_MPICH_ABI = "12"  # MPICH and all its derivatives share this number.
_VERSION_PATTERNS: dict[Family, str] = {
    "Open MPI": "Open ?(MPI|RTE)",
    "Intel MPI": r"Intel\(R\) MPI",
    "MPICH": "HYDRA",
    "Cray MPICH": PALS_VERSION,
}


class Library(NamedTuple):
    """The MPI library that a program loads."""

    family: Family = ""
    links_pmix: bool = False
    bin_folder: str = ""  # where its own mpiexec would be
    is_certain: bool = False  # false if it is only that of some program which the command mentions


class Mpiexec(NamedTuple):
    """An mpiexec that is installed."""

    path: str
    family: Family
    is_of_pbs: bool = False  # PBS installs a script of this name, which hands over to the next one on the PATH.


class Search(NamedTuple):
    """The variables of a task that decide which programs and libraries are found. Answers are remembered by these."""

    variables: tuple[tuple[str, str], ...]

    @classmethod
    def of(cls, env: Mapping[bytes, bytes]) -> "Search":
        names = [name for name in env if name in _SEARCH_VARIABLES or name.startswith(_CONTAINER_VARIABLES)]
        return cls(tuple((os.fsdecode(name), os.fsdecode(env[name])) for name in sorted(names)))

    @property
    def path(self) -> str:
        return dict(self.variables).get("PATH", os.defpath)

    def output_of(self, *argv: str) -> str:
        """Run a program with these variables, and return all that it printed. One that cannot run gives nothing."""
        env = {**os.environ, **dict(self.variables)}
        try:
            done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, env=env, timeout=_PROBE_TIMEOUT)
        except (OSError, subprocess.TimeoutExpired):
            return ""
        return os.fsdecode(done.stdout + done.stderr)


@lru_cache(16)
def remembered_output(search: Search, *argv: str) -> str:
    return search.output_of(*argv)


def library_of(argv: Sequence[str], search: Search) -> Library:
    """Return the MPI library that a command needs, with no family if none is found.

    The MPI program need not be the first word: it may follow `env A=1` or `cd run &&`, or stand in a script.
    """
    if first := _program_path(argv[0], search):
        library = _library_of_program(first, search)
        if library.family:
            return library._replace(is_certain=True)
    # A Python beside an MPI program is likely to prepare its input, and no more. So Pythons come last.
    for program in sorted(_programs_mentioned(argv, search), key=_is_python):
        library = _library_of_program(program, search)
        if library.family:
            return library
    return Library()


def library_in_container(argv: Sequence[str], enter: tuple[str, ...], search: Search) -> tuple[Library, bool]:
    """Return what `library_of` would in the container that `enter` leads into, and whether that can start ranks."""
    library, has_mpiexec = _ask_container(enter, search, argv[0])
    if library.family:
        return library._replace(is_certain=True), has_mpiexec
    words = sorted(dict.fromkeys(_words_mentioned(argv, search)), key=_is_python)[:_MOST_PROGRAMS]
    return _ask_container(enter, search, *words)


@lru_cache(256)
def _ask_container(enter: tuple[str, ...], search: Search, *words: str) -> tuple[Library, bool]:
    listing = search.output_of(*enter, "/bin/sh", "-c", _LIST_IN_CONTAINER, _LIST_MPI4PY_LIBRARIES, *words)
    return _library_in(listing)._replace(bin_folder=""), "has mpiexec" in listing


def _words_mentioned(argv: Sequence[str], search: Search) -> list[str]:
    words = _words_in(" ".join(argument[:_MOST_BYTES] for argument in argv[:_MOST_WORDS]))
    for word in words[:_MOST_WORDS]:
        words += _words_in(_script_text(_program_path(word, search) or word))
    return words


def _programs_mentioned(argv: Sequence[str], search: Search) -> list[str]:
    """Return the paths of the programs that a command names, or that a script which it names does."""
    distinct = list(dict.fromkeys(_words_mentioned(argv, search)))[:_MOST_PROGRAMS]
    paths = [_program_path(word, search) for word in distinct]
    return [path for path in paths if path]


def _program_path(word: str, search: Search) -> str | None:
    found = shutil.which(word, path=search.path)
    return os.path.abspath(found) if found else None


def _words_in(text: str) -> list[str]:
    """Return the words of a shell text that could name a program. Comments do not count, but a #! line does."""
    without_comments = re.sub(r"(?m)^\s*#(?!!).*", "", text)
    return re.findall(r"(?<![\w./+$-])[\w./][\w./+-]{0,999}", without_comments)


def _script_text(path: str) -> str:
    """Return the opening of a shell script, or the #! line of another script. Any other file gives nothing."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return ""
    with open(path, "rb") as file:
        text = os.fsdecode(file.read(_MOST_BYTES))
    first_line = text.partition("\n")[0]
    if path.endswith(".sh") or re.match(r"#!.*sh\b", first_line):
        return text
    return first_line if first_line.startswith("#!") else ""


def _is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python[\d.]*t?", os.path.basename(program)))


@lru_cache(1024)
def _library_of_program(program: str, search: Search) -> Library:
    if not _is_python(program):
        return _library_in(search.output_of("ldd", program))
    # mpi4py prefers an MPI that is installed in its own virtual environment. Asking it takes much longer.
    folder = os.path.dirname(program)
    is_overridden = any(name.startswith("MPI4PY") for name, _ in search.variables)
    if not is_overridden and os.path.exists(f"{folder}/../pyvenv.cfg"):
        beside = shutil.which("mpiexec", path=folder)
        if beside:
            return Library(mpiexec_at(beside, search).family, bin_folder=folder)
    return _library_in(search.output_of(program, "-c", _LIST_MPI4PY_LIBRARIES))


def _library_in(listing: str) -> Library:
    """Return the MPI library among the shared libraries that ldd or /proc/self/maps lists."""
    match = re.search(_LIBMPI, listing)
    if not match:
        return Library()
    folder, name, abi = match.groups()
    bin_folder = re.sub(r"/lib(64)?(/release|/debug)?$", "/bin", folder)
    return Library(_family_of(folder, name, abi), links_pmix="/libpmix" in listing, bin_folder=bin_folder)


def _family_of(folder: str, name: str, abi: str) -> Family:
    if abi != _MPICH_ABI:
        return "Open MPI"
    if "_" in name or folder.endswith("/lib-abi-mpich"):  # In that folder, Cray's library has MPICH's name.
        return "Cray MPICH"
    if re.search("/(intel|oneapi|impi)[^/]*/(.*/)?mpi/|/impi/", f"{folder}/"):
        return "Intel MPI"
    return "MPICH"


@lru_cache(256)
def mpiexec_at(path: str, search: Search) -> Mpiexec:
    """Find out which family the mpiexec at this path is of."""
    if is_pals(path):
        return Mpiexec(path, "Cray MPICH")
    version = search.output_of(path, "--version")
    for family, pattern in _VERSION_PATTERNS.items():
        if re.search(pattern, version):
            return Mpiexec(path, family)
    return Mpiexec(path, "", is_of_pbs="pbs_version" in version)


@lru_cache(256)
def find_mpiexec(library: Library, search: Search) -> Mpiexec | None:
    """Return the first mpiexec that suits the library, or failing that the first of all."""
    folders = [library.bin_folder, *search.path.split(os.pathsep), os.path.dirname(sys.executable)]
    first = None
    for folder in filter(None, folders):
        for name in ("mpiexec", "mpiexec.openmpi", "mpiexec.mpich"):
            if path := shutil.which(name, path=folder):
                mpiexec = mpiexec_at(path, search)
                if are_compatible(library.family, mpiexec.family) and not mpiexec.is_of_pbs:
                    return mpiexec
                first = first or mpiexec
    return first


def are_compatible(library: Family, mpiexec: Family) -> bool:
    """Tell whether the two may speak the same protocol. Open MPI speaks PMIx, and all the others speak PMI."""
    if not library or not mpiexec:
        return True
    return (library == "Open MPI") == (mpiexec == "Open MPI")
