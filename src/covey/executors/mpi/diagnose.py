"""What a failed task's last words say about the way that it was launched."""

import re

WAY_OUT = "set COVEY_MPIEXEC to the mpiexec of the program's MPI, or COVEY_MPI to srun:pmix or srun:pmi2"
# Open MPI's first words count as well as its last, since srun may end the step before those have come.
_NO_WORLD = rb"covey_wrong_launcher|fd[= ]60606|MPIR_pmi_init|Unreachable in file \w+_client|abort before MPI_INIT"


def is_step_limit(stderr: bytes) -> bool:
    """Whether Slurm has refused a step because its job has had MaxStepCount of them. No later one will start."""
    return b"Step limit reached for this job" in stderr


def explain_failure(stderr: bytes) -> str:
    """Nothing, unless an MPI launch is to blame."""
    if re.search(_NO_WORLD, stderr):
        return f"MPI did not start, as happens if the launcher is from another MPI than the program; {WAY_OUT}"
    return "its Slurm job has used up its steps (MaxStepCount)" if is_step_limit(stderr) else ""
