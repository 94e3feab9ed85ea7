"""Runs one of Parsl's MPI apps, which starts its ranks itself, in the worker on the first of its nodes."""

import os
from collections.abc import Callable
from typing import Any

from covey.stored import stored_name


@stored_name
def run_parsl_mpi_app(specification: dict[str, Any], app: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call the app with the variables that Parsl's own `MPIExecutor` sets, such as `PARSL_MPI_PREFIX`."""
    from parsl.executors.high_throughput.mpi_prefix_composer import compose_all

    hosts = os.environ.get("COVEY_HOSTS", os.uname().nodename).split(",")
    variables = {f"PARSL_{key.upper()}": str(value) for key, value in specification.items()}
    variables |= compose_all("srun" if "SLURM_JOB_ID" in os.environ else "mpiexec", specification, hosts)
    variables["PARSL_MPI_NODELIST"] = ",".join(hosts)
    os.environ.update(variables)
    try:
        return app(*args, **kwargs)
    finally:
        for name in variables:
            os.environ.pop(name, None)
