"""The fields that sinfo and scontrol can print for nodes, each in the form that Slurm gives it."""

from dataclasses import dataclass

from covey.model.nodes import BOUNDLESS, Capacity
from covey.sites.spec_parsing.host_lists import compress
from covey.slurm_compat.cluster import PARTITION, Cluster
from covey.slurm_compat.jobs.table import JobTable

_STATE_CODES = {"allocated": "alloc", "mixed": "mix"}


@dataclass
class NodeUse:
    """A node under the name that jobs see, with what the running jobs hold of it. Memory is in megabytes."""

    name: str
    host: str
    capacity: Capacity
    is_up: bool
    cores: int = 0
    gpus: int = 0
    memory: int = 0

    @property
    def state(self) -> str:
        if not self.is_up:
            return "down"
        if self.cores >= self.capacity.cores:
            return "allocated"
        return "mixed" if self.cores else "idle"


def list_nodes(jobs: JobTable, cluster: Cluster) -> list[NodeUse]:
    """Return the nodes that the run has now."""
    uses = {}
    for name, own_name in cluster.node_names.items():
        node = jobs.node(own_name)
        assert node.capacity
        uses[own_name] = NodeUse(name, node.host, node.capacity, node.state in ("up", "quiet", "starting"))
    for row in jobs.rows():
        if row.state != "RUNNING":
            break
        for part, nodes in zip(row.submission.job.parts, jobs.nodes_of(row.id), strict=False):
            for job_node in nodes:
                if use := uses.get(job_node.member.node):
                    use.cores += job_node.member.cores
                    use.gpus += len(job_node.member.gpus)
                    use.memory += part.memory
    return list(uses.values())


class NodeFields:
    """The fields of one line about some nodes. Those that are no totals describe the first.

    With no nodes, they describe one that a pilot is to bring, as far as that is known.
    """

    def __init__(self, nodes: list[NodeUse], partition: str, cluster: Cluster) -> None:
        promised = cluster.groups[0][0] if cluster.groups else BOUNDLESS
        first = nodes[0] if nodes else NodeUse("", "", promised, is_up=False)
        capacity = first.capacity
        self.partition = partition
        self.marked_partition = f"{partition}*" if partition == PARTITION else partition
        self.is_default = "YES" if partition == PARTITION else "NO"
        self.node_list = compress(node.name for node in nodes)
        self.host = first.host
        self.count = len(nodes)
        self.state = first.state if nodes else "n/a"
        self.state_code = _STATE_CODES.get(self.state, self.state)
        self.upper_state = self.state.upper()

        self.cpus = capacity.cores if capacity.cores < BOUNDLESS.cores else 0
        self.used_cpus = first.cores
        self.topology = f"1:{self.cpus}:1"
        self.memory = capacity.memory >> 20 if capacity.memory < BOUNDLESS.memory else 0
        self.used_memory = first.memory
        self.free_memory = self.memory - first.memory
        self.gres = f"gpu:{capacity.gpus}" if 0 < capacity.gpus < BOUNDLESS.gpus else "(null)"
        self.used_gres = f"gpu:{first.gpus}"

        up = [node for node in nodes if node.is_up]
        busy = sum(bool(node.cores) for node in up)
        self.busy_and_idle = f"{busy}/{len(up) - busy}"
        self.node_states = f"{self.busy_and_idle}/{len(nodes) - len(up)}/{len(nodes)}"
        self.total_cpus = sum(node.capacity.cores for node in nodes)
        up_cpus = sum(node.capacity.cores for node in up)
        busy_cpus = sum(min(node.cores, node.capacity.cores) for node in up)
        self.cpu_states = f"{busy_cpus}/{up_cpus - busy_cpus}/{self.total_cpus - up_cpus}/{self.total_cpus}"
