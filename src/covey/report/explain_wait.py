"""Why a task waits. It is worked out from the run directory, so it needs no route to the root."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property

from msgspec.structs import replace

from covey.core.root.named_resources import throttle_size
from covey.model.display_text import clipped, printable, show_count
from covey.model.gangs import count_slots
from covey.model.id_ranges import RangeMap, merge_spans
from covey.model.nodes import Capacity, Node
from covey.model.task_ids import show_spans
from covey.model.task_spec import Block, Needs
from covey.model.units import show_duration, show_size
from covey.report.counts import by_interest, show_pilot
from covey.report.dependencies import holdups, unmet
from covey.report.kinds import show_needs
from covey.report.loads import Loads
from covey.report.timeline import TimedAttempts, Timeline, holdings

_SHOWN = 4  # nodes, pilots or links of a chain


class WaitExplainer:
    def __init__(self, chronicle: Timeline) -> None:
        self._chronicle, self._history = chronicle, chronicle.history
        self._attempts = chronicle.running()
        self._running = {each.first: each for each in reversed(self._attempts)}  # of its copies, the oldest

    def explain(self, id: int) -> Iterator[str]:
        """Follow its dependencies to the first task that has none left, and say what holds that one up."""
        subject, seen = "It", {id}
        while spans := unmet(next(self._history.blocks(id, id + 1))[1], self._history):
            if len(seen) <= _SHOWN:
                count = sum(end - first for first, end in spans)
                which = f"{show_count(count)}: {show_spans(spans)}" if count > 1 else self._task(spans[0][0])
                yield f"{subject} waits for {which}."
            running = (each.first for each in self._attempts if any(first <= each.first < end for first, end in spans))
            if (id := next(running, spans[0][0])) in seen:
                return
            subject = f"{'At the head of that chain, t' if len(seen) > _SHOWN else 'T'}{self._task(id)[1:]}"
            seen.add(id)
        if awaited := self._chronicle.awaited():
            yield f"The run waits for {printable(awaited)}."
        elif not self._chronicle.live:
            yield f"The run has {'lost its root' if self._running else 'stopped'}. `covey resume` goes on with it."
        elif stretch := self._running.get(id):
            yield f"{subject} has been running on {stretch.life.node} for {self._age(stretch)}."
        else:
            block = next(self._history.blocks(id, id + 1))[0]
            if held := [*holdups(block, self._history, self._chronicle.now)]:
                yield from (f"{subject} {each}" for each in held)
                return
            first, *others = [*self._resources(block)] or [*self._pilots(block)] or [*self._room(block)]
            yield f"{subject} {first}"
            yield from others

    def _task(self, id: int) -> str:
        return f"task {id} ({clipped(self._chronicle.name(id), 60)})"

    def _age(self, stretch: TimedAttempts) -> str:
        return show_duration(round(stretch.ends[0] - stretch.start, 1))

    def _resources(self, block: Block) -> Iterator[str]:
        totals = self._chronicle.run.setup().total_resources
        for name, amount in block.template.needs.resources:
            held = {id: dict(self._chronicle.needs(id).resources).get(name, 0) for id in self._running}
            total = throttle_size(name) or totals.get(name, 0)
            if sum(held.values()) + amount > total:
                holders = _ids([id for id, count in held.items() if count])
                if throttle_size(name):
                    yield f"waits for its array's limit of {total:,} at once. Running: {holders}."
                else:
                    yield f"waits for the resource {printable(name)}={amount}. The run has {total}, held by {holders}."
                return

    def _usable(self, block: Block) -> list[Node]:
        needs, until = block.template.needs, self._chronicle.now + block.template.least_seconds
        nodes = (node for node in self._chronicle.nodes.values() if node.capacity and node.state == "up")
        return [n for n in nodes if (n.ends is None or n.ends > until) and (not needs.only or n.name in needs.only)]

    def _pilots(self, block: Block) -> Iterator[str]:
        needs, nodes = block.template.needs, self._chronicle.nodes.values()
        if count_slots(needs, Counter(node.capacity for node in self._usable(block) if node.capacity)):
            return
        asks = printable(show_needs(needs))
        if count_slots(needs, Counter(node.capacity for node in nodes if node.capacity and node.state == "up")):
            asks += f" for {show_duration(block.template.least_seconds)}"
        pilots = [pilot for pilot in self._chronicle.run.pilots() if needs.site in ("", pilot.site)]
        yield f"waits for {'a pilot' if pilots else 'a node'}: none that is up can give it {asks}."
        for pilot in by_interest(pilots)[:_SHOWN]:
            yield f"  pilot {show_pilot(pilot)}"
        for node in [node for node in nodes if node.capacity and node.state not in ("up", "stopped")][:_SHOWN]:
            yield f"  node {node.name} is {node.state}"

    @cached_property
    def _holders(self) -> dict[str, list[int]]:
        holders = defaultdict(list)
        for stretch in self._attempts:
            for node, _, _ in holdings(stretch, self._chronicle.needs(stretch.first)):
                holders[node].append(stretch.first)
        return holders

    def _free(self, node: Node, loads: dict[str, tuple[float, float]]) -> Capacity:
        assert node.capacity
        cores, gpus = loads.get(node.name, (0, 0))
        memory = sum(node.capacity.demand(self._chronicle.needs(id))[2] for id in self._holders[node.name])
        return replace(
            node.capacity,
            cores=max(0, node.capacity.cores - round(cores)),
            gpus=max(0, int(node.capacity.gpus - gpus + 0.1)),
            memory=max(0, node.capacity.memory - memory),
        )

    def _room(self, block: Block) -> Iterator[str]:
        needs, loads = block.template.needs, Loads(self._chronicle).read()
        free = {node: self._free(node, loads) for node in self._usable(block)}

        def fits(needs: Needs) -> bool:
            whole = needs.nodes and not needs.spread
            return count_slots(needs, Counter(c for node, c in free.items() if not whole or c == node.capacity)) > 0

        ahead, size = list(self._ahead(block)), self._chronicle.archive.size(block.first)
        if 0 < (room := count_slots(needs, Counter(free.values()))) < size:
            yield f"waits for room for all its {size:,} processes at once, and there is room for {room:,}."
            yield from (self._describe(node, free[node], needs) for node in list(free)[:_SHOWN])
        elif not fits(needs):
            rank = Needs(needs.cores, needs.gpus, needs.memory, site=needs.site)
            able = [node for node in free if node.capacity and node.capacity.slots(rank)]
            lacking = [
                noun
                for noun, less in (("GPUs", replace(needs, gpus=0)), ("memory", replace(needs, memory=0)))
                if less != needs and fits(less)
            ]
            what = "whole nodes" if needs.nodes and not needs.spread else (lacking or ["cores"])[0]
            yield f"waits for {what}: it needs {printable(show_needs(needs))}, and that is not free."
            yield from (self._describe(node, free[node], needs) for node in able[:_SHOWN])
            if len(able) > _SHOWN:
                yield f"  and {show_count(len(able) - _SHOWN, 'more node')}"
        elif wide := next((each for each in ahead if not fits(each.template.needs)), None):
            yield (
                f"waits behind a reservation: what is free is kept for {self._task(wide.first)}, which comes first and "
                f"needs {printable(show_needs(wide.template.needs))}."
            )
            yield "With an `estimate` that ends before that task can start, it would pass."
        else:
            yield "is ready, and waits its turn. Cores look free while their workers start, and between quick tasks."
        if count := sum(each.count for each in ahead):
            yield f"By priority and id, {show_count(count, 'ready task')} {'is' if count == 1 else 'are'} ahead of it."

    def _ahead(self, block: Block) -> Iterator[Block]:
        """Ready tasks that the default order starts first."""
        history, now = self._history, self._chronicle.now

        def key(block: Block) -> tuple[float, int, int]:
            return -block.template.priority, -block.template.level, block.first

        started: RangeMap[None] = RangeMap()
        for id in {*history.pasts, *self._running}:
            started.put(id, id + 1, None)
        for gap in history.ended.gaps(1, history.next_id):
            for span in started.gaps(*gap):
                for other, tasks in history.blocks(*span):
                    if key(other) < key(block) and not (unmet(tasks, history) or any(holdups(other, history, now))):
                        inside = other.first < block.first < other.end
                        yield other.part(other.first, block.first) if inside else other

    def _describe(self, node: Node, free: Capacity, needs: Needs) -> str:
        assert node.capacity
        parts = [f"{free.cores} of {node.capacity.cores} cores"]
        parts += [f"{free.gpus} of {node.capacity.gpus} GPUs"] * bool(needs.gpus)
        parts += [f"{show_size(free.memory)} of {show_size(node.capacity.memory)}"] * bool(needs.memory)
        holders = self._holders[node.name]
        return f"  {node.name} has {', '.join(parts)} free" + (f"; it runs {_ids(holders)}" if holders else "")


def _ids(ids: list[int]) -> str:
    return f"task{'s' * (len(ids) != 1)} {show_spans(merge_spans((id, id + 1) for id in ids))}"
