"""Fit the simulator's costs to real runs, or check the simulator against other real runs. See docs/scaling.md."""

import argparse
import json
import os
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import msgspec
import numpy
import psutil

import covey
from covey.cli.requests import ask
from covey.client.connection import Connection
from covey.client.environment import take_context
from covey.core.launcher.batching import BATCH_SECONDS
from covey.formats.inline_command import read_line
from covey.model.client_messages import DefineContext, Submit
from covey.model.nodes import Capacity
from covey.model.task_spec import Function, Template
from covey.sim.costs import Costs
from covey.sim.loads import synthetic
from covey.sim.simulation import Cluster, simulate
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader, read_tally

CORES = 2
QUIET = 0.1  # of the machine, that other programs may take during a case that counts
FITTED_LENGTHS = 0.005, 0.05, 0.4
CHECKED_LENGTHS = 0.03, 0.1, 1.0
TERMS = "cold", "turn", "child", "block", "report", "launcher_turn", "start", "ran", "packet"


class Tree:
    """A real run on local launchers, whose workers have all started."""

    def __init__(self, ensemble, nodes, cores):
        self.ensemble, self.run = ensemble, RunDir(ensemble.dir)
        self._count = 0
        while sum(node.state == "up" and node.role == "launcher" for node in self.run.nodes()) < nodes:
            time.sleep(0.05)
        for kind in "command", "function":
            self.sleep(kind, 0.3, nodes * cores)

    def sleep(self, kind, seconds, count, distinct=False):
        """Give the ids."""
        if kind == "function":
            list(self.ensemble.map(time.sleep, [seconds] * count))
        else:
            context = take_context()
            line = {"words": ["sleep", str(seconds)], "shell": None, "table": None}
            tasks = read_line(Template(context=context.key), array=None if distinct else f"1-{count}", **line)
            with closing(Connection.open(self.run)) as connection:
                ask(connection, DefineContext(context), Submit(tasks * count if distinct else tasks))
        self._count += count
        while read_tally(self.run).done < self._count:
            time.sleep(0.2)
        return self._count - count + 1, self._count + 1

    def makespans(self, spans):
        """From the first start to the last end, as the journals have them."""
        archive = RunReader(self.run)
        for span in spans:
            rows = list(archive.rows(*span, live=False))
            yield max(row.end for row in rows) - min(row.start for row in rows)

    def disturbed(self, *case):
        """As `sleep`, with the share of the machine that other programs took meanwhile."""
        before = self._cpu_seconds()
        span = self.sleep(*case)
        total, busy, own = (b - a for a, b in zip(before, self._cpu_seconds(), strict=True))
        return max(0.0, busy - own) / total, span

    def _cpu_seconds(self):
        machine, me = psutil.cpu_times(), psutil.Process()
        own = 0.0
        for process in me, *me.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                own += sum(process.cpu_times()[:4])
        return sum(machine), machine.user + machine.nice + machine.system + machine.steal, own

    def executor_seconds(self):
        """The CPU time of all that the launchers have started."""
        launchers = [psutil.Process(node.pid) for node in self.run.nodes() if node.role == "launcher"]
        return sum(sum(each.cpu_times()[:4]) for launcher in launchers for each in launcher.children(recursive=True))


@contextmanager
def tree(nodes, cores=CORES, depth=None):
    with tempfile.TemporaryDirectory() as folder:
        pilot = f"local:nodes={nodes},cores={cores}"
        with covey.Ensemble(dir=f"{folder}/run", pilots=[pilot], depth=depth) as ensemble:
            yield Tree(ensemble, nodes, cores)


def count_for(cores, seconds, most):
    """About two seconds of tasks, and at least three for each core."""
    return cores * max(3, min(round(2 / seconds), most // cores))


def fit(saved):
    samples, executors, loads = [], {"command": [0, 0], "function": [0, 0]}, []
    for nodes, cores, depth in (1, 12, 1), (3, 2, 1), (9, 1, 2), (28, 1, 1):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(COVEY_PROBE=folder, PYTHONPATH=str(Path(__file__).parent / "probe"))
            with tree(nodes, cores, depth) as real:
                began = time.monotonic()
                for kind, seconds in ((kind, seconds) for kind in executors for seconds in FITTED_LENGTHS):
                    before, count = real.executor_seconds(), count_for(nodes * cores, seconds, 600)
                    real.sleep(kind, seconds, count, distinct=kind == "command" and seconds == FITTED_LENGTHS[1])
                    if seconds > BATCH_SECONDS:  # The costs are those of a task that goes to its executor alone.
                        executors[kind][0] += real.executor_seconds() - before
                        executors[kind][1] += count
            for path in Path(folder).iterdir():
                lines = [json.loads(line) for line in path.read_text().splitlines()]
                loads.append(lines[0]["all"])
                lines = [line for line in lines if line["time"] > began]
                samples += [{key: b[key] - a.get(key, 0) for key in b} for a, b in pairwise(lines)]
    counts = numpy.array([[sample.get(term, 0) for term in TERMS] for sample in samples], float)
    main, every = (numpy.array([sample[key] - sample.get("probe", 0) for sample in samples]) for key in ("main", "all"))
    costs = dict(zip(TERMS, least_squares(counts, main), strict=True))
    costs["wire"] = 2 * (every - main).sum() / counts[:, TERMS.index("packet")].sum()
    costs["command"], costs["call"] = (seconds / count for seconds, count in executors.values())
    costs["load"] = numpy.median(loads)
    for name, seconds in costs.items():
        print(f"{name:14}{seconds * 1e6:10.1f} us")
    errors = counts @ [costs[term] for term in TERMS] - main
    print(f"{len(samples)} samples; R squared is {1 - errors.var() / main.var():.3f}")
    if saved:
        saved.write_text(json.dumps(costs))


def least_squares(counts, seconds):
    """With no negative cost, and with errors weighed as those of sums are."""
    weights = 1 / numpy.sqrt(seconds + 1e-3)
    kept, costs = numpy.ones(counts.shape[1], bool), numpy.zeros(counts.shape[1])
    while True:
        costs[kept] = numpy.linalg.lstsq(counts[:, kept] * weights[:, None], seconds * weights)[0]
        if costs.min() >= 0:
            return costs * seconds.sum() / (counts @ costs).sum()
        worst = costs.argmin()
        kept[worst], costs[worst] = False, 0


def check(sizes, repeats, saved):
    costs = msgspec.json.decode(saved.read_bytes(), type=Costs) if saved else Costs()
    print("| launchers | kind | task | tasks | ideal | measured | simulated | error | range of runs | other load |")
    print("|" + " --- |" * 10)
    worst = 0
    for nodes in sizes:
        cases = [
            (kind, s, count_for(nodes * CORES, s, 3000)) for kind in ("command", "function") for s in CHECKED_LENGTHS
        ]
        with tree(nodes) as real:
            others, spans = zip(*(real.disturbed(*case) for case in cases * repeats), strict=True)
            measured = list(real.makespans(spans))
        measured, others = numpy.reshape([measured, others], (2, repeats, -1)).transpose(0, 2, 1)
        for (kind, seconds, count), runs, other in zip(cases, measured, numpy.median(others, axis=1), strict=True):
            real_seconds = numpy.median(runs)
            base = [Template(Function(b"", "sleep"), collect=True)] if kind == "function" else []
            cluster = Cluster([Capacity(CORES)] * nodes, cpus=len(os.sched_getaffinity(0)), costs=costs)
            outcome = simulate(synthetic(count, seconds, 0, False, 0, *base), cluster)
            error = outcome.makespan_s / real_seconds - 1
            worst = max(worst, abs(error))
            times = " | ".join(f"{each:.2f} s" for each in (outcome.lower_bound_s, real_seconds, outcome.makespan_s))
            noise = f"{min(runs):.2f} to {max(runs):.2f} s | {other:.0%}{' DISTURBED' * bool(other > QUIET)}"
            print(f"| {nodes} | {kind} | {seconds:g} s | {count:,} | {times} | {error:+.1%} | {noise} |", flush=True)
    print(f"The largest error is {worst:.1%}; the target is 15%.")
    return int(worst > 0.15)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("fit", "check"))
    parser.add_argument("sizes", nargs="*", type=int, default=[4, 16, 64], help="launchers, for check")
    parser.add_argument("--repeats", type=int, default=5, help="runs of each case, of which the median counts")
    parser.add_argument("--costs", type=Path, help="a file for this machine's costs: fit writes it, and check reads it")
    args = parser.parse_intermixed_args()
    return fit(args.costs) if args.step == "fit" else check(args.sizes, args.repeats, args.costs)


if __name__ == "__main__":
    sys.exit(main())
