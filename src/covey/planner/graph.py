"""A workflow's edges: those that it declares, and those that follow from its files.

Nodes are the tasks, and then the barriers. A barrier stands for the end of many tasks, so that n tasks which wait for
m others cost n + m edges.
"""

from collections.abc import Sequence
from functools import cached_property

from covey.formats.abstract_workflow import Workflow
from covey.model.errors import InputError

Parents = Sequence[Sequence[int]]


class Cycle(Exception):
    def __init__(self, path: list[int]) -> None:
        self.path = path  # each waits for the next, and the last for the first


def sort(parents: Parents) -> list[int]:
    """Parents come first. Nodes that are in order already stay so."""
    order: list[int] = []
    state = bytearray(len(parents))  # 1: on the path, 2: in the order
    for start in range(len(parents)):
        if state[start]:
            continue
        path, rest = [start], [iter(parents[start])]
        state[start] = 1
        while path:
            for node in rest[-1]:
                if state[node] == 1:
                    raise Cycle(path[path.index(node) :])
                if not state[node]:
                    state[node] = 1
                    path.append(node)
                    rest.append(iter(parents[node]))
                    break
            else:
                rest.pop()
                state[path[-1]] = 2
                order.append(path.pop())
    return order


def longest_paths(parents: Parents, order: list[int], weights: Sequence[float]) -> list[float]:
    """To the end of each node. Those beyond the weights weigh nothing."""
    lengths, count = [0.0] * len(parents), len(weights)
    for node in order:
        before = max(map(lengths.__getitem__, parents[node]), default=0.0)
        lengths[node] = before + weights[node] if node < count else before
    return lengths


class Graph:
    def __init__(self, workflow: Workflow) -> None:
        self.workflow, self.tasks, self.size = workflow, workflow.tasks, len(workflow.tasks)
        self.producers: dict[str, int] = {}
        self.rivals: dict[str, list[int]] = {}  # all producers of the files that have several
        self.external: dict[str, list[int]] = {}  # the readers of the files that no task writes
        self.implied: set[str] = set()  # of those: folders that tasks write into, and files in such outputs
        self.parents: list[Sequence[int]] = []
        self._find_producers()
        self._link()
        if not workflow.logical and self.external:
            self._link_folders()
        try:
            self.order = sort(self.parents)
        except Cycle as cycle:
            raise self._refusal([node for node in cycle.path if node < self.size]) from None

    def _find_producers(self) -> None:
        producers = self.producers
        for position, task in enumerate(self.tasks):
            for name in task.outputs:
                if (first := producers.setdefault(name, position)) != position:
                    self.rivals.setdefault(name, [first]).append(position)

    def _link(self) -> None:
        producers, rivals = self.producers, self.rivals
        for position, task in enumerate(self.tasks):
            found = []
            for name in task.inputs:
                if (producer := producers.get(name)) is None:
                    self.external.setdefault(name, []).append(position)
                elif name in rivals:
                    found += [other for other in rivals[name] if other != position]
                elif producer != position:
                    found.append(producer)
            found += task.parents
            self.parents.append(list(dict.fromkeys(found)) if len(found) > 1 else found)
        self.parents += self.workflow.barriers

    def _link_folders(self) -> None:
        written: dict[str, list[str]] = {}
        for name in self.producers:
            written.setdefault(name.rpartition("/")[0], []).append(name)
        inside: dict[str, list[str]] = {}
        for folder, names in written.items():
            for outer in _folders(f"{folder}/"):
                if outer in self.external:
                    inside.setdefault(outer, []).extend(names)
        for name, readers in self.external.items():
            names = inside.get(name) or [outer for outer in _folders(name) if outer in self.producers]
            if not (writers := {self.producers[each] for each in names}):
                continue
            self.implied.add(name)
            passing = [each for each in names if each in self.tasks[self.producers[each]].temporary]
            barriers: dict[int | None, int] = {}
            for reader in readers:
                if (own := reader if reader in writers else None) not in barriers:
                    barriers[own] = len(self.parents)
                    self.parents.append(sorted(writers - {reader}))
                self.parents[reader] = [*self.parents[reader], barriers[own]]
                self.tasks[reader].inputs += [each for each in passing if self.producers[each] != reader]

    def _refusal(self, path: list[int]) -> InputError:
        start = path.index(min(path))
        names = [self.tasks[node].label for node in path[start:] + path[: start + 1]]
        names[20:-20] = ["..."] if len(names) > 41 else names[20:-20]
        return InputError(
            f"{self.workflow.where(self.tasks[path[start]])}: a cycle, in which each waits for the next: "
            f"{' -> '.join(names)}; remove one of these dependencies or inputs"
        )

    def rivalries(self) -> list[str]:
        lines = []
        for name, positions in self.rivals.items():
            first, second, where = self.tasks[positions[0]], self.tasks[positions[1]], self.workflow.where
            more = f", and of {len(positions) - 2:,} more" if len(positions) > 2 else ""
            both = f"{first.label} ({where(first)}) and {second.label}{more}"
            lines.append(f'{where(second)}: "{name}" is an output of both {both}')
            if len(lines) == 10:
                break
        return lines

    @cached_property
    def children(self) -> list[list[int]]:
        children: list[list[int]] = [[] for _ in self.parents]
        for node, parents in enumerate(self.parents):
            for parent in parents:
                children[parent].append(node)
        return children

    def figures(self) -> dict[str, float | None]:
        runtimes = [task.runtime or 0.0 for task in self.tasks]
        timed = any(task.runtime is not None for task in self.tasks)
        critical = max(longest_paths(self.parents, self.order, runtimes)) if timed else 0
        return {
            "tasks": self.size,
            "edges_with_files": self._count_edges(),
            "levels_with_files": int(max(longest_paths(self.parents, self.order, [1] * self.size))),
            "external_inputs": len(self.external),
            "total_work_s": round(sum(runtimes), 3) if timed else None,
            "critical_path_with_files_s": round(critical, 3) if timed else None,
        }

    def _count_edges(self) -> int:
        """Pairs of tasks, as if there were no barriers."""
        size, count = self.size, 0
        if len(self.parents) == size:
            return sum(map(len, self.parents))
        last: tuple[list[int], set[int]] = [], set()
        for parents in self.parents[:size]:
            if (barriers := [node for node in parents if node >= size]) != last[0]:
                last = barriers, {task for barrier in barriers for task in self.parents[barrier]}
            count += len(last[1]) + sum(node < size and node not in last[1] for node in parents)
        return count


def _folders(path: str) -> list[str]:
    """Those that hold it, the nearest first."""
    folders = []
    while path := path.rpartition("/")[0]:
        folders.append(path)
    return folders
