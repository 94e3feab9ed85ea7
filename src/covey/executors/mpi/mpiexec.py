"""The kinds of mpiexec, each as an `MpiLauncher`: Open MPI's, MPICH's Hydra, Intel's, Cray's PALS, and unknown ones."""

import os
import re
from abc import ABC, abstractmethod

from covey.executors.mpi.detect import Mpiexec
from covey.sites.batch_support.mpi_support import (
    HYDRA_OPTIONS,
    LONGEST_ARGUMENT,
    Family,
    MpiLauncher,
    MpiRequest,
    MpiSupport,
    Serves,
    host_of_each_rank,
    spill,
)
from covey.sites.job_environment import mpiexec_variables

_OPEN_MPI_DEFAULTS = {
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
}
_HYDRA_DEFAULTS = {"I_MPI_PIN": "0"}
# These are only for one host. Across several, Open MPI 5 would ignore their counts, and put all ranks on the first.
_OVERSUBSCRIBE = {"OMPI_MCA_rmaps_base_oversubscribe": "1", "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}


class _AnyMpiexec(ABC):
    """What all kinds have in common. `late_variables` are those that are set only as the mpiexec starts."""

    rank_expression = "${PMI_RANK:-${PMIX_RANK:-${OMPI_COMM_WORLD_RANK:-$PALS_RANKID}}}"
    serves: Serves = ""
    _defaults: dict[str, str]

    def __init__(self, found: Mpiexec, request: MpiRequest, support: MpiSupport, late_variables: list[str]) -> None:
        self.name = found.path
        self._family = found.family
        self._request = request
        self._support = support
        self._late_variables = late_variables

    def objection(self) -> str:
        if self._request.mpiexec_fits:
            return ""
        program = f"this {self._request.family} program"
        return f"it is from {self._family}, and would start each rank of {program} as a world of its own"

    def host_order(self, hosts: list[str]) -> list[str]:
        return self._support.hydra_host_order(hosts) if self._request.has_remote_ranks else hosts

    def hidden_variables(self) -> dict[str, str]:
        if self._request.has_remote_ranks and self._support.mpiexec_reads_job:
            return {}
        env = self._request.env
        return {name: env[name] for name in mpiexec_variables(env)}

    def command(self, ranks: dict[str, int], argv: list[str]) -> tuple[list[str], dict[str, str]]:
        hidden = self.hidden_variables()
        env = self._defaults | {name: value for name, value in self._request.env.items() if name not in hidden}
        if not self._request.has_remote_ranks:
            return [*self._opening(ranks), *argv], _OVERSUBSCRIBE | env
        env = self._with_remote_start(ranks, env)
        return [*self._opening(ranks), *self._host_options(ranks, env), *argv], env

    def _opening(self, ranks: dict[str, int]) -> list[str]:
        return [self.name, *self._request.options, "-n", str(sum(ranks.values()))]

    def _with_remote_start(self, ranks: dict[str, int], env: dict[str, str]) -> dict[str, str]:
        """Add the variables that tell any kind of mpiexec how to start its daemons on other hosts."""
        start = self._support.remote_start(ranks, env)
        if start is None:
            return env
        method_in_prte = "ssh" if start.method == "rsh" else start.method
        names = [*HYDRA_OPTIONS, f"OMPI_MCA_plm_{start.method}_args", f"PRTE_MCA_plm_{method_in_prte}_args"]
        return start.env | dict.fromkeys(names if start.options else (), start.options)

    @abstractmethod
    def _host_options(self, ranks: dict[str, int], env: dict[str, str]) -> list[str]:
        """Return the options that start so many ranks on each host, with this environment."""


class OpenMpi(_AnyMpiexec):
    """Open MPI's mpiexec, which passes to other hosts only its own variables and those that it is told to."""

    serves = "Open MPI"
    _defaults = _OPEN_MPI_DEFAULTS

    def host_order(self, hosts: list[str]) -> list[str]:
        return hosts

    def _host_options(self, ranks: dict[str, int], env: dict[str, str]) -> list[str]:
        inline = ",".join(_hosts_with_counts(ranks))
        if len(inline) < LONGEST_ARGUMENT:
            options = ["--host", inline]
        else:
            options = ["--hostfile", spill([f"{host} slots={count}" for host, count in ranks.items()], env)]
        for name in (*env, *self._late_variables):
            if re.fullmatch(r"[A-Za-z_]\w*", name) and not name.startswith(("OMPI_", "PRTE_")):
                options += ["-x", name]
        return options


class Hydra(_AnyMpiexec):
    """MPICH's mpiexec."""

    serves: Serves = "MPICH"
    _defaults = _HYDRA_DEFAULTS

    def _host_options(self, ranks: dict[str, int], env: dict[str, str]) -> list[str]:
        places = _hosts_with_counts(ranks)
        inline = ",".join(places)
        if len(inline) < LONGEST_ARGUMENT:
            return ["-hosts", inline]
        return ["-f", spill(places, env)]


class IntelHydra(Hydra):
    """Intel MPI's mpiexec. Only a machine file gives it a count for each host."""

    def _host_options(self, ranks: dict[str, int], env: dict[str, str]) -> list[str]:
        return ["-machinefile", spill(_hosts_with_counts(ranks), env)]


class UnknownMpiexec(Hydra):
    """An mpiexec that does not say what it is, such as a site's own script.

    It gets Hydra's options. It also gets Open MPI's variables, which do no harm to any other kind.
    """

    serves = ""
    _defaults = _OPEN_MPI_DEFAULTS


class Pals(_AnyMpiexec):
    """Cray's mpiexec. It is part of the batch system, so it keeps the job's variables and always gets its hosts."""

    def hidden_variables(self) -> dict[str, str]:
        return {}

    def command(self, ranks: dict[str, int], argv: list[str]) -> tuple[list[str], dict[str, str]]:
        env = self._request.env
        options = ["--cpu-bind", "none", "--no-transfer", *self._host_options(ranks, env)]
        return [*self._opening(ranks), *options, *argv], env

    def _host_options(self, ranks: dict[str, int], env: dict[str, str]) -> list[str]:
        counts = set(ranks.values())
        if len(counts) > 1:
            return ["--ppn", "1", "--hostfile", spill(host_of_each_rank(ranks), env)]
        per_host = ["--ppn", str(counts.pop())]
        inline = ",".join(host or os.uname().nodename for host in ranks)
        if len(inline) < LONGEST_ARGUMENT:
            return ["--hosts", inline, *per_host]
        return ["--hostfile", spill(list(ranks), env), *per_host]


_BY_FAMILY: dict[Family, type[OpenMpi | Hydra | Pals]] = {
    "Open MPI": OpenMpi,
    "MPICH": Hydra,
    "Intel MPI": IntelHydra,
    "Cray MPICH": Pals,
    "": UnknownMpiexec,
}


def launcher_for(found: Mpiexec, request: MpiRequest, support: MpiSupport, late_variables: list[str]) -> MpiLauncher:
    return _BY_FAMILY[found.family](found, request, support, late_variables)


def _hosts_with_counts(ranks: dict[str, int]) -> list[str]:
    return [f"{host}:{count}" for host, count in ranks.items()]
