"""Reads the options that size a job or a step into numbers."""

from collections.abc import Callable, Sequence

from covey.model.errors import InputError
from covey.sites.spec_parsing.host_lists import expand
from covey.slurm_compat.errors import SlurmError
from covey.slurm_compat.parsing import values
from covey.slurm_compat.parsing.grammar import MEMORY_OPTIONS, Options

_MAX_TASKS = 1 << 22
_EXCLUSIVE_OPTIONS = (
    ("ntasks-per-gpu", "gpus-per-task"),
    ("ntasks-per-gpu", "ntasks-per-node"),
    ("cpus-per-gpu", "cpus-per-task"),
)


def divide_up(dividend: int, divisor: int) -> int:
    """Return the quotient, rounded up."""
    return -(-dividend // divisor)


class ResourceRequest:
    """What a step, or one component of a job, asks for. An amount that is not given is 0. Memory is in megabytes."""

    def __init__(self, options: Options) -> None:
        """Raise SlurmError if the options contradict each other, or ask for what covey does not have."""
        self.options = options
        self.min_nodes, self.max_nodes = values.parse_node_range(options["nodes"]) if "nodes" in options else (0, 0)
        self.tasks = self._read("ntasks")
        self.tasks_per_node = self._read("ntasks-per-node")
        self.cpus_per_task = self._read("cpus-per-task")
        self.min_cpus_per_node = self._read("mincpus")
        self.cpus_per_gpu = self._read("cpus-per-gpu")

        gres_gpus = self._read_gres()
        self.gpus = self._read("gpus", values.parse_gpus)
        self.gpus_per_task = self._read("gpus-per-task", values.parse_gpus)
        self.gpus_per_node = self._read("gpus-per-node", values.parse_gpus) or gres_gpus
        asked = [options.get(name, "") for name in ("gpus", "gpus-per-task", "gpus-per-node")]
        self.gpu_types = values.gpu_types_in(asked, options.get("gres", ""))

        memory_options = [name for name in MEMORY_OPTIONS if name in options]
        if len(memory_options) > 1:
            raise options.error(memory_options[-1], "--mem, --mem-per-cpu, and --mem-per-gpu are mutually exclusive.")
        self.memory_per_node = self._read("mem", values.parse_megabytes)
        self.memory_per_cpu = self._read("mem-per-cpu", values.parse_megabytes)
        self.memory_per_gpu = self._read("mem-per-gpu", values.parse_megabytes)

        self.required_nodes = self._read_nodes("nodelist")
        self.excluded_nodes = self._read_nodes("exclude")

        self.tasks_per_gpu = self._read("ntasks-per-gpu")
        self.has_derived_tasks = False  # Its number of tasks follows from its GPUs.

    def _read(self, name: str, parse: Callable[[str], int] = values.parse_count) -> int:
        return parse(self.options[name]) if name in self.options else 0

    def _read_gres(self) -> int:
        """Return the number of GPUs on each node that `--gres` asks for."""
        counts = values.parse_gres(self.options.get("gres", ""))
        if others := sorted(counts.keys() - {"gpu"}):
            message = f'Invalid generic resource (gres) specification: covey has "gpu" only, and no "{others[0]}"'
            raise self.options.error("gres", message)
        return counts.get("gpu", 0)

    def _read_nodes(self, name: str) -> list[str]:
        host_list = self.options.get(name, "")
        if "/" in host_list:
            raise self.options.error(name, f"covey does not support a file for --{name}; list the nodes")
        try:
            return list(dict.fromkeys(expand(host_list)))
        except InputError as error:
            raise self.options.error(name, f"Invalid --{name} specification: {error}") from None

    def derive_for_step(self) -> None:
        """Work out the number of tasks from that of GPUs, or the other way round, if their ratio is given."""
        if self.tasks_per_gpu:
            self.tasks = self.tasks or self.tasks_per_gpu * (self.gpus or self.gpus_per_node * (self.min_nodes or 1))
            if not self.gpus and not self.gpus_per_node:
                self.gpus = divide_up(self.tasks, self.tasks_per_gpu)
        if self.gpus and self.gpus_per_task and not self.tasks:
            self.tasks = max(1, self.gpus // self.gpus_per_task)
        self._check_task_count()

    def derive_for_job(self) -> list[str]:
        """Work out the counts that follow from the given ones, and return Slurm's warnings."""
        self.min_nodes = max(self.min_nodes, len(self.required_nodes))
        has_fixed_nodes = self.max_nodes <= self.min_nodes
        if has_fixed_nodes and not self.tasks:
            self.tasks = self.tasks_per_node * (self.min_nodes or 1)
        warnings = self.drop_nodes_without_tasks()
        had_tasks = bool(self.tasks)
        for first, second in _EXCLUSIVE_OPTIONS:
            if first in self.options and second in self.options:
                raise self.options.error(second, f"--{second} is mutually exclusive with --{first}")

        if self.gpus and self.gpus_per_node:
            nodes = self._ratio(self.gpus, self.gpus_per_node, "gpus", "gpus-per-node")
            if not self.min_nodes <= nodes <= (self.max_nodes or nodes):
                raise self._contradiction("nodes", "disagrees with --gpus and --gpus-per-node")
            self.min_nodes = self.max_nodes = nodes
        if self.tasks_per_gpu:
            self._derive_from_tasks_per_gpu()
        elif self.gpus_per_task:
            self._derive_from_gpus_per_task(has_fixed_nodes)
        if 0 < self.gpus < self.min_nodes:
            raise self._contradiction("gpus", "is less than --nodes")
        # Each node must have a task, and a GPU if a total is given.
        self.max_nodes = min(filter(None, (self.max_nodes, self.tasks, self.gpus)), default=0)
        self.has_derived_tasks = bool(self.tasks) and not had_tasks
        self._check_task_count()
        return warnings

    def _derive_from_tasks_per_gpu(self) -> None:
        gpus = self.gpus or (self.gpus_per_node or 1) * (self.min_nodes or 1)
        self.tasks = self.tasks or gpus * self.tasks_per_gpu
        self.tasks_per_node = self.gpus_per_node * self.tasks_per_gpu
        if not self.gpus and not self.gpus_per_node:
            self.gpus = divide_up(self.tasks, self.tasks_per_gpu)

    def _derive_from_gpus_per_task(self, has_fixed_nodes: bool) -> None:
        if self.gpus:
            tasks = self._ratio(self.gpus, self.gpus_per_task, "gpus", "gpus-per-task")
            if self.tasks not in (0, tasks):
                raise self._contradiction("ntasks", "disagrees with --gpus and --gpus-per-task")
            self.tasks = tasks
        if self.gpus_per_node:
            per_node = self._ratio(self.gpus_per_node, self.gpus_per_task, "gpus-per-node", "gpus-per-task")
            if self.tasks_per_node not in (0, per_node):
                raise self._contradiction("ntasks-per-node", "disagrees with --gpus-per-node and --gpus-per-task")
            self.tasks_per_node = per_node
        if has_fixed_nodes and not self.tasks:
            self.tasks = self.min_nodes * (self.tasks_per_node or 1)
        self.cpus_per_task = self.cpus_per_task or self.cpus_per_gpu * self.gpus_per_task

    def _ratio(self, whole: int, part: int, whole_option: str, part_option: str) -> int:
        if whole % part:
            raise self._contradiction(whole_option, f"is no multiple of --{part_option}")
        return whole // part

    def _contradiction(self, option: str, cause: str) -> SlurmError:
        return self.options.error(option, f"Invalid generic resource (gres) specification: --{option} {cause}")

    def _check_task_count(self) -> None:
        if max(self.tasks, (self.min_nodes or 1) * (self.tasks_per_node or 1)) > _MAX_TASKS:
            raise self.options.error("ntasks", f"more than the limit of {_MAX_TASKS:,} tasks")

    def drop_nodes_without_tasks(self) -> list[str]:
        """Ask for no more nodes than tasks. Return Slurm's warning, if that is a change."""
        if not 0 < self.tasks < self.min_nodes:
            return []
        warning = f"Warning: can't run {self.tasks} processes on {self.min_nodes} nodes, setting nnodes to {self.tasks}"
        self.min_nodes = self.max_nodes = self.tasks
        return [warning]

    def drop_conflicting_tasks_per_node(self) -> list[str]:
        """Ignore `--ntasks-per-node` if it disagrees with the tasks and nodes. Return srun's warning, if it has one."""
        per_node = self.tasks_per_node
        if not (per_node and self.tasks and self.min_nodes) or per_node == self.tasks // self.min_nodes:
            return []
        self.tasks_per_node = 0
        if self.tasks <= per_node:
            return []
        return [
            f"Warning: can't honor --ntasks-per-node set to {per_node} which doesn't match the requested tasks "
            f"{self.tasks} with the number of requested nodes {self.min_nodes}. Ignoring --ntasks-per-node."
        ]

    def gpus_on_nodes(self, tasks_on_nodes: Sequence[int]) -> list[int]:
        """Return how many GPUs it needs on each node, given how many tasks it has on each."""
        if self.gpus_per_node:
            return [self.gpus_per_node] * len(tasks_on_nodes)
        if self.gpus_per_task:
            return [self.gpus_per_task * tasks for tasks in tasks_on_nodes]
        each, left_over = divmod(self.gpus, len(tasks_on_nodes))
        return [each + 1] * left_over + [each] * (len(tasks_on_nodes) - left_over)

    def memory_on_node(self, cores: int, gpus: int) -> int:
        """Return how many megabytes it needs on a node where it has so many cores and GPUs."""
        return self.memory_per_node + self.memory_per_cpu * cores + self.memory_per_gpu * gpus
