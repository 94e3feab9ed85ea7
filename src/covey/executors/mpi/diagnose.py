"""Reads from a failed task's standard error whether the way that its ranks were launched is to blame."""

import re

WAY_OUT = "set COVEY_MPIEXEC to the mpiexec of the program's MPI, or COVEY_MPI to srun:pmix or srun:pmi2"

FAIL_UNLESS_SERVED = {"MPICH": {"OMPI_MCA_pml": "covey_wrong_launcher"}, "Open MPI": {"PMI_FD": "60606"}}
"""For an MPI launcher that serves one kind of library, the variables that make the other kind fail to start.

A library that finds no MPI launcher of its own kind makes each rank a world of one, and all seems well. So a program
whose library is not known gets a setting that only the wrong library reads.
"""

# Open MPI's first complaint counts as well as its last, since srun may end the step before the last has come.
_NO_WORLD = rb"covey_wrong_launcher|fd[= ]60606|MPIR_pmi_init|Unreachable in file \w+_client|abort before MPI_INIT"


def is_step_limit(stderr: bytes) -> bool:
    """Tell whether Slurm has refused a step because its job has had MaxStepCount of them. No later one will start."""
    return b"Step limit reached for this job" in stderr


def explain_failure(stderr: bytes) -> str:
    """Return what to add to a task's failure if its MPI launch is to blame, and otherwise nothing."""
    if re.search(_NO_WORLD, stderr):
        return f"MPI did not start, as happens if the launcher is from another MPI than the program; {WAY_OUT}"
    if is_step_limit(stderr):
        return "its Slurm job has used up its steps (MaxStepCount)"
    return ""
