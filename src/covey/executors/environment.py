"""Works out the environment variables and the CPUs that a task starts with."""

from collections.abc import Iterable, MutableMapping
from typing import TYPE_CHECKING, TypeVar

import msgspec

from covey.model.base_struct import Data
from covey.model.nodes import MASKS, Hardware
from covey.model.pilots import Allocation
from covey.model.task_spec import GangMember
from covey.model.value_refs import StoreSpec

if TYPE_CHECKING:  # Workers load this module, and need nothing of the core.
    from covey.core.events import PreparedSoftware, ResourceLease, StartBatch

Env = dict[bytes, bytes]

EnvChanges = tuple[tuple[bytes, bytes | None], ...]
"""Variables to set in an environment. A value of None unsets one."""

ALL_MASKS = (*(name.encode() for name in MASKS.values()), b"HIP_VISIBLE_DEVICES", b"GPU_DEVICE_ORDINAL")
"""The variables that limit which GPUs a process sees, of all vendors."""

_AnyEnv = TypeVar("_AnyEnv", bound=MutableMapping[bytes, bytes])
_NO_INTEL_GPU = b"9999"  # Level Zero reads an empty mask as all devices, and skips an index that does not exist.
_READ_AT_START = (
    *(b"OMP_", b"KMP_", b"MKL_", b"OPENBLAS_"),
    *(b"LD_", b"PYTHON", b"MALLOC_"),
    *(b"CUDA_", b"HSA_", b"XLA_", b"ZE_"),
)


class NodeEnvironment(Data, tag=True):
    """What executors know of the node on which they run tasks."""

    dir: bytes  # The run directory.
    node: str
    host: str
    hardware: Hardware
    allocation: Allocation | None = None
    changes: EnvChanges = ()  # These are made to every submitter's environment.
    shared: bool = True  # This is false if the host cannot see the run directory, and `dir` is a scratch folder.
    store: StoreSpec | None = None  # A volunteer has none.
    allocation_found: float = 0  # This is the same on all nodes of one allocation, and tells it from any other.
    umask: int | None = None  # It has one only if its pilot's set-up lines have changed the root's.

    @property
    def has_own_python(self) -> bool:
        """Whether its interpreter was chosen for it, so that its workers must not get the submitter's packages."""
        return bool(self.allocation and self.allocation.python)

    def allocation_of(self, order: "StartBatch") -> Allocation | None:
        """Return the allocation, with all its hosts if the batch's task spans several."""
        if not self.allocation or not order.blocks[0].gang:
            return self.allocation
        from covey.sites.allocations import with_all_hosts

        return with_all_hosts(self.allocation)

    def gang_of(self, order: "StartBatch") -> tuple[GangMember, ...]:
        """Return the members of the batch's gang. A task on a part of this node counts as a gang of one."""
        from covey.core.launcher.gang_reservations import member_of

        block = order.blocks[0]
        if block.gang:
            return block.gang.members
        return (member_of(self.node, self.host, self.hardware, order.lease, block.template.needs.ranks),)


def task_environment(order: "StartBatch", node: NodeEnvironment) -> Env:
    """Return the submitter's environment with the node's changes, and with the variables for the batch's resources.

    The task's own `env` option is not in it. That goes over all of these.
    """
    block = order.blocks[0]
    gang = block.gang
    env = overlay(order.context.env.copy(), node.changes)
    if order.software:
        overlay(env, order.software.changes)
    env[b"COVEY_DIR"] = node.dir
    if gang:
        env[b"COVEY_HOSTS"] = ",".join(member.host for member in gang.members).encode()
        if block.template.needs.spread:
            env[b"COVEY_TEAM"] = msgspec.json.encode(gang.members)
        elif node.allocation and (not block.template.needs.ranks or block.template.mpi == "none"):
            from covey.sites.allocations import variables_for_hosts

            env |= variables_for_hosts(node.allocation, [member.host for member in gang.members], env)
    if node.hardware.vendor:
        # AMD applies its masks one after the other, so a second one would hide the devices that the first leaves.
        for name in ALL_MASKS:
            env.pop(name, None)
        env |= {name.encode(): value.encode() for name, value in node.hardware.numbering}
    ranks_here = gang.members[0].ranks if gang else block.template.needs.ranks
    env[b"OMP_NUM_THREADS"] = b"%d" % max(1, len(order.lease.cores) // (ranks_here or 1))
    env |= gpu_mask(node.hardware, order.lease.gpus)
    return env


def other_python(software: "PreparedSoftware | None") -> tuple[bytes, bytes] | None:
    """Return the argument of `python_command` that makes a worker run in this software's interpreter."""
    return (software.python, software.lent_packages) if software and software.python else None


def overlay(env: _AnyEnv, changes: Iterable[tuple[bytes, bytes | None]]) -> _AnyEnv:
    """Make the changes in this very environment, and return it."""
    for name, value in changes:
        if value is None:
            env.pop(name, None)
        else:
            env[name] = value
    return env


def is_read_at_start(name: bytes) -> bool:
    """Tell whether a warm worker would miss a change to this variable, because a library reads it as it loads."""
    return name.startswith(_READ_AT_START) or name.endswith(b"_THREADS") or name in ALL_MASKS


def gpu_mask(hardware: Hardware, gpus: tuple[int, ...]) -> Env:
    """Return the variable that shows a process only these GPUs, or no variable on a node that has none."""
    if not hardware.vendor:
        return {}
    mask = ",".join(hardware.gpus[number] for number in dict.fromkeys(gpus)).encode()
    if not mask and hardware.vendor == "intel":
        mask = _NO_INTEL_GPU
    return {MASKS[hardware.vendor].encode(): mask}


def cpus_of(hardware: Hardware, lease: "ResourceLease") -> tuple[int, ...]:
    """Return the kernel's numbers for a lease's cores, or none on a node where tasks are not pinned."""
    if not hardware.cpus:
        return ()
    return tuple([hardware.cpus[core] for core in lease.cores])


def share_of(items: tuple[int, ...], rank: int, ranks: int) -> tuple[int, ...]:
    """Return one rank's part of some cores or GPUs. With fewer of those than ranks, they are shared."""
    first = len(items) * rank // ranks
    end = len(items) * (rank + 1) // ranks
    return items[first : max(first + 1, end)]
