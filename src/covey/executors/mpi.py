"""The command line that starts a program as MPI ranks on this node."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from functools import lru_cache

from covey.core.events import Booking
from covey.executors.environment import Env, cpus_of, gpu_mask, share_of
from covey.model.commands import SHELL
from covey.model.nodes import Hardware
from covey.model.tasks import Template

# covey has booked the cores and binds the ranks itself.
_OPEN_MPI = {
    b"OMPI_MCA_hwloc_base_binding_policy": b"none",
    b"PRTE_MCA_hwloc_default_binding_policy": b"none",
    b"OMPI_MCA_rmaps_base_oversubscribe": b"1",
    b"PRTE_MCA_rmaps_default_mapping_policy": b":oversubscribe",
    b"OMPI_ALLOW_RUN_AS_ROOT": b"1",
    b"OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": b"1",
}
_RANK = "${PMI_RANK:-${PMIX_RANK:-$OMPI_COMM_WORLD_RANK}}"


def mpi_command(
    words: list[bytes], env: Env, template: Template, booking: Booking, hardware: Hardware, pin: bool
) -> tuple[list[bytes], Env]:
    """Wrap `words` in mpiexec, and in a script that gives each rank its own CPUs and GPUs."""
    ranks = template.needs.ranks
    program = (words[2].split() or words)[0] if words[:2] == [SHELL, b"-c"] else words[0]
    path = os.fsdecode(env.get(b"PATH", b""))
    mpiexec = env.get(b"COVEY_MPIEXEC") or _find_mpiexec(shutil.which(os.fsdecode(program), path=path), path)
    cases = []
    for rank in range(ranks):
        mask = gpu_mask(hardware, share_of(booking.gpus, rank, ranks))
        own = {name: value for name, value in mask.items() if name not in dict(template.env)}
        exports = "".join(f"export {name.decode()}={shlex.quote(value.decode())}; " for name, value in own.items())
        cpus = share_of(cpus_of(hardware, booking), rank, ranks) if pin else ()
        taskset = f"taskset -c {','.join(map(str, cpus))} " if cpus else ""
        cases.append(f'{rank}) {exports}exec {taskset}"$@";;')
    script = f'case {_RANK} in {" ".join(cases)} *) exec "$@";; esac'
    # The words go inside the script, because mpiexec gives a meaning of its own to a lone colon.
    script = f"set -- {shlex.join(map(os.fsdecode, words))}; {script}"
    crowded = {} if hardware.cpus else {b"OMPI_MCA_mpi_yield_when_idle": b"1"}
    return [mpiexec, b"-n", b"%d" % ranks, SHELL, b"-c", os.fsencode(script)], _OPEN_MPI | crowded | env


@lru_cache(256)
def _find_mpiexec(program: str | None, path: str) -> bytes:
    """The first one of the MPI that the program is linked to. Another would start each rank as a world of its own."""
    beside_python = os.path.dirname(sys.executable)
    folders = [*path.split(os.pathsep), beside_python]
    if program and os.path.dirname(program) == beside_python:
        folders.insert(0, beside_python)
    names = ("mpiexec", "mpiexec.openmpi", "mpiexec.mpich")
    found = [file for folder in folders for name in names if (file := shutil.which(name, path=folder))]
    if not found:
        raise FileNotFoundError(2, 'no MPI found; load one, or run "pip install mpich"', "mpiexec")
    if program and (library := re.search(r"libmpi(ch)?\.so\.(\d+)", _output_of("ldd", program))):
        open_mpi = library[2] != "12"  # MPICH and its derivatives share that number
        for file in found:
            if bool(re.search("Open ?(MPI|RTE)", _output_of(file, "--version"))) == open_mpi:
                return os.fsencode(file)
    return os.fsencode(found[0])


def _output_of(*words: str) -> str:
    return subprocess.run(words, capture_output=True, text=True, errors="replace").stdout
