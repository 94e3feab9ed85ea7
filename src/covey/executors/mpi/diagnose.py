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
_CROWDED = rb"Error configuring interconnect|No VNIs available|execution daemon on host \S+ didn't accept task"


def guard_of_world(links_pmix: bool) -> str:
    """Return shell commands for a rank whose MPI launcher is of no known kind, such as a site's script.

    They look at what the MPI launcher has set for the rank, and make each kind of library fail that would find nothing.
    """
    pmix = "$PMIX_RANK$OMPI_COMM_WORLD_RANK"
    pmi = "$PMI_FD$PMI_PORT$PMI_RANK$PALS_RANKID" + (pmix if links_pmix else "")
    return "; ".join(
        f'[ -n "{signs}" ] || export {name}={value}'
        for signs, other_kind in ((pmix, "MPICH"), (pmi, "Open MPI"))
        for name, value in FAIL_UNLESS_SERVED[other_kind].items()
    )


def is_step_limit(stderr: bytes) -> bool:
    """Tell whether Slurm has refused a step because its job has had MaxStepCount of them. No later one will start."""
    return b"Step limit reached for this job" in stderr


def is_crowded(stderr: bytes) -> bool:
    """Tell whether a launch was refused only because others are using its nodes' network or slots."""
    return bool(re.search(_CROWDED, stderr))


def explain_failure(stderr: bytes) -> str:
    """Return what to add to a task's failure if its MPI launch is to blame, and otherwise nothing."""
    if re.search(_NO_WORLD, stderr):
        return f"MPI did not start, as happens if the launcher is from another MPI than the program; {WAY_OUT}"
    if is_step_limit(stderr):
        return "its Slurm job has used up its steps (MaxStepCount)"
    if is_crowded(stderr):
        return "its nodes take no more MPI launches at once; to start fewer, set COVEY_MPI_STEPS"
    return ""
