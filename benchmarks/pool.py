"""Simulate a 4.5-hour group on a pool of volatile, unequal hosts. docs/groups.md has the model and the table.

The root's real recruiting, dataspace and replacement run on a virtual clock. Hosts and programs are modelled here.
"""

import argparse
import math
from random import Random
from statistics import mean, stdev

from msgspec import msgpack
from msgspec.structs import replace

from covey.core.replication.coordinator import ReplicaCoordinator
from covey.core.replication.node_scores import NodeScores
from covey.model.dataspace_calls import DataspaceCall
from covey.model.nodes import Capacity, Node
from covey.model.task_spec import Block, Failure, Function, Replication, Template
from covey.model.tree_messages import KILL, DataspaceRequest
from covey.sim.clock import Clock

MINUTE, HOUR = 60, 3600
SIZE, HOSTS, STEPS, STEP = 32, 200, 54, 5 * MINUTE
UPTIMES, DOWNTIME = (1 * HOUR, 6 * HOUR, 48 * HOUR), 30 * MINUTE
START, CHECKPOINT, NOTICE = 60, 15, 30
WATCHED, LONGEST = 24 * HOUR, 100 * HOUR


class BlindHosts(NodeScores):
    def merit(self, node, usual_speed, now):
        return 1.0


def program(position, restored, speed, interval):
    """Give seconds to spend, and calls to make."""
    for step in range(int(restored or 0), STEPS):
        yield STEP / speed
        yield DataspaceCall("put", f"{step} {position.rank}")
        for neighbour in (position.rank - 1, position.rank + 1):
            yield DataspaceCall("read", f"{step} {neighbour % SIZE}")
        if (step + 1) * STEP % interval == 0:
            yield CHECKPOINT
            yield DataspaceCall("checkpoint", value=b"%d" % (step + 1))


class Pool:
    """Stands for the tree, and for the rest of the root."""

    def __init__(self, seed, replicas, selection, interval):
        rng, self.clock, self.interval = Random(seed), Clock(), interval
        self.nodes, self.programs, self.positions, self.places, self.end = {}, {}, {}, {}, math.inf
        for name in map(str, range(HOSTS)):
            self.nodes[name] = Node(name, "launcher", name, None, None, "up", Capacity(1), speed=rng.uniform(0.5, 1.5))
            self.come(name, Random(rng.random()), rng.choice(UPTIMES))
        hosts = (NodeScores if selection else BlindHosts)(self.nodes, {}, id, 0)
        self.root = ReplicaCoordinator(self, self, hosts, 1, id, print)
        block = Block(Template(Function(b"", "job"), copies=Replication(replicas, size=SIZE)), 1, 1)
        self.clock.at(WATCHED, self.tell, self.root.admit, block)

    def run(self):
        while self.end == math.inf and self.clock.now < WATCHED + LONGEST:
            self.clock.run(self.clock.now + 10)
            if self.root.alarm <= self.clock.now:
                self.tell(int)
        return (self.end - WATCHED) / HOUR

    def tell(self, method, *args):
        self.root.now = self.clock.now
        method(*args)
        while self.root.advance(True):
            pass

    # Hosts.

    def come(self, name, rng, uptime):
        if self.clock.now:
            self.set_state(name, "up")
        self.clock.after(rng.expovariate(1 / uptime), self.go, name, rng, uptime)

    def go(self, name, rng, uptime):
        for copy in [copy for copy, place in self.places.items() if place == name]:
            self.drop(copy)
            self.clock.after(NOTICE, self.tell, self.root.ended, copy, None, Failure("lost"))
        self.clock.after(NOTICE, self.set_state, name, "lost")
        self.clock.after(NOTICE + rng.expovariate(1 / DOWNTIME), self.come, name, rng, uptime)

    def set_state(self, name, state):
        self.nodes[name] = replace(self.nodes[name], state=state)
        self.tell(self.root.nodes_changed, [self.nodes[name]])

    # Copies.

    def drop(self, copy):
        for books in (self.places, self.programs, self.positions):
            books.pop(copy, None)

    def ask(self, copy, call):
        if copy in self.places:
            self.tell(self.root.asked, DataspaceRequest(copy, 0, self.places[copy], call, self.positions.get(copy)))

    def proceed(self, copy):
        if copy in self.places:
            if (step := next(self.programs[copy], None)) is None:
                self.tell(self.root.ended, copy, msgpack.encode((self.positions[copy], b"result")), None)
            elif isinstance(step, DataspaceCall):
                self.ask(copy, step)
            else:
                self.clock.after(step, self.proceed, copy)

    # For the root.

    def enqueue(self, block):
        self.places[block.first] = block.template.needs.only[0]
        self.clock.after(0, self.tell, self.root.started, block.first)
        self.clock.after(START, self.ask, block.first, DataspaceCall("begin"))

    def mark(self, spans, mark):
        assert mark == KILL
        for copy, _ in spans:
            self.drop(copy)

    def answer(self, message):
        if place := self.places.get(copy := message.id):
            self.positions[copy] = message.after
            if message.before is None:
                self.programs[copy] = program(message.after, message.value, self.nodes[place].speed, self.interval)
            self.clock.after(0, self.proceed, copy)

    def started(self, block, first, end):
        pass

    def decided(self, block, failure, value):
        assert failure is None, failure
        self.end = self.clock.now

    def expects_nodes(self):
        return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10)
    seeds = range(parser.parse_args().runs)
    print("| Checkpoints | Hosts | 1 replica | 2 replicas | 3 replicas |\n| --- | --- | --- | --- | --- |")
    for minutes in (15, 60):
        for selection in (False, True):
            cells = [[Pool(seed, n, selection, minutes * MINUTE).run() for seed in seeds] for n in (1, 2, 3)]
            figures = " | ".join(f"{mean(hours):.1f} ± {stdev(hours):.1f}" for hours in cells)
            print(f"| Every {minutes} min | {'Selected' if selection else 'At random'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
