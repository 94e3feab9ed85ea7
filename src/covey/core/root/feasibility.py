"""Whether a task could ever run: on the root's own nodes, or in a pilot that the run may yet get."""

import math
from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from covey.core.root.pilots import PilotManager, PilotPool
from covey.model.gangs import count_slots, why_unfit
from covey.model.nodes import Capacity, Node
from covey.model.pilots import PilotTemplate
from covey.model.task_spec import Needs, Template
from covey.model.units import show_duration

_Source = tuple[Counter[Capacity], float]  # nodes that a task may span, and the most time that it gets there


class Feasibility:
    def __init__(
        self,
        nodes: dict[str, Node],
        fleet: PilotManager,
        chain: PilotTemplate | None,
        joinable: Capacity | None,
        now: float,
    ) -> None:
        self._nodes, self._fleet, self._began = nodes, fleet, now
        self._own = [name for name, node in nodes.items() if node.capacity]
        self._chain = [PilotPool(chain)] if chain else []
        self._joinable = joinable  # the largest node that may join by itself
        self.is_open = False  # such nodes may join now
        self._sources: dict[bool, list[_Source]] = {}
        self._longest: dict[tuple[Needs, bool], float] = {}

    def refresh(self) -> None:
        self._sources.clear()
        self._longest.clear()

    def why_unfit(self, needs: Needs, seconds: float) -> str | None:
        """A run that has no nodes and no pilots at all may be given any."""
        longest = self._most_seconds(needs, left=False)
        if self._joinable and needs.site == self._joinable.site:
            if needs.ranks and not self._joinable.runs_mpi:
                return f"needs ranks, which {needs.site}s do not offer"
            if needs.nodes > 1:  # Each joins alone, and no task spans two children that have joined.
                return f"needs several nodes, which {needs.site}s do not offer"
            if not self.is_open:  # The run may be opened to them next.
                return None
        if seconds <= longest or not (sources := self._find_sources(left=False)):
            return None
        if longest < 0:
            return why_unfit(needs, [nodes for nodes, _ in sources])
        return f"needs {show_duration(seconds)}, and no allocation gives it more than {show_duration(longest)}"

    def is_stranded(self, needs: Needs) -> bool:
        """Whether all that could have run it has been lost, given up or cancelled."""
        return not self.waits_for_joiners(needs) and needs.seconds > self._most_seconds(needs, left=True)

    def waits_for_joiners(self, needs: Needs) -> bool:
        """Tell whether a task asks for the site of the nodes that join by themselves, which can always come later."""
        return self._joinable is not None and needs.site == self._joinable.site

    def timed(self, template: Template) -> Needs:
        """The needs of a task that may have been refused for lack of time. Rounding keeps the shapes few."""
        needs, seconds = template.needs, template.least_seconds
        if not seconds or all(limit == math.inf for _, limit in self._find_sources(left=False)):
            return needs
        if 2 * seconds < self._most_seconds(needs, left=False):
            seconds = 2 ** (math.ceil(4 * math.log2(seconds)) / 4)
        return replace(needs, seconds=seconds)

    def _most_seconds(self, needs: Needs, left: bool) -> float:
        """It is negative if no nodes fit."""
        longest = self._longest.get((needs, left))
        if longest is None:
            if len(self._longest) > 4096:
                self._longest.clear()
            fitting = (limit for nodes, limit in self._find_sources(left) if count_slots(needs, nodes))
            longest = self._longest[needs, left] = max(fitting, default=-1.0)
        return longest

    def _find_sources(self, left: bool) -> list[_Source]:
        if left not in self._sources:
            supplies = (*self._fleet.supplies.values(), *self._chain)
            sources = [(supply.nodes, supply.seconds) for supply in supplies if not (left and supply.spent)]
            sources.append(self._source((self._nodes[name] for name in self._own), left))
            if self._joinable and self.is_open:
                sources.append((Counter({self._joinable: 1}), math.inf))
            for pilot in self._fleet.live.values():
                supply = self._fleet.supplies[pilot.spec]
                sources += [(supply.nodes, supply.seconds)] * bool(supply.spent)
            self._sources[left] = [source for source in sources if source[0]]
        return self._sources[left]

    def _source(self, nodes: Iterable[Node], left: bool) -> _Source:
        usable = [node for node in nodes if not left or node.state not in ("lost", "sick", "stopped")]
        ends = max((node.ends or math.inf for node in usable), default=math.inf)
        return Counter(node.capacity for node in usable if node.capacity), max(0.0, ends - self._began)
