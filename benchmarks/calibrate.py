"""Fit the simulator's costs to real runs, or check the simulator against other real runs. See docs/performance.md."""

import argparse
import json
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from itertools import pairwise, product
from pathlib import Path

import msgspec
import numpy
import psutil
import work

import covey
from covey.cli.root_requests import ask, next_serial
from covey.client.connection import Connection
from covey.client.environment import take_context
from covey.core.launcher.batching import BATCH_SECONDS
from covey.formats.submission_building import split_into_submissions
from covey.model.client_messages import DefineContext, Submit, Wait
from covey.model.commands import pack_params
from covey.model.nodes import Capacity
from covey.model.task_spec import Command, Submission, Template
from covey.sim.cpu_costs import Costs
from covey.sim.simulation import Cluster, simulate
from covey.sim.workloads import draw_lengths, synthetic_workload
from covey.store.run_directory import RunDir

CORES = 2
MAX_OTHER_LOAD = 0.1  # A case is marked as disturbed if other programs take more of the machine than this.
SPREAD = 0.5
FORMS = "table", "map"  # The one is of commands, and the other of functions.
FITTED_LENGTHS = 0.005, 0.05, 0.4
CHECKED_LENGTHS = 0.03, 0.1, 1.0
TERMS = (  # These are the fields of Costs that the probe counts.
    "cold_turn",
    "manager_turn",
    "child",
    "block",
    "launcher_turn",
    "batch_start",
    "executor_report",
    "packet",
)
# The probe counts these too. A fit cannot tell them from others that go with them, so they keep their values.
HELD_TERMS = "child_message", "journal_record"
TARGET_ERROR = 0.15


class Tree:
    """Runs sleeping tasks in a real run on local launchers, whose workers have all started."""

    def __init__(self, ensemble, nodes, cores):
        self.ensemble = ensemble
        self.run = RunDir(ensemble.dir)
        while sum(node.state == "up" and node.role == "launcher" for node in self.run.nodes()) < nodes:
            time.sleep(0.2)
        workers = set()
        while len(workers) < nodes * cores:
            workers.update(ensemble.map(work.name_worker_after, [0.5] * nodes * cores))
        for _ in range(2):
            self.sleep("table", 0.5, nodes * cores)

    def sleep(self, form, seconds, count):
        """Run so many tasks that sleep for uneven times, and return the seconds from their submission to their end."""
        lengths = draw_lengths(count, seconds, spread=SPREAD)[1:]
        if form == "map":
            began = time.monotonic()
            list(self.ensemble.map(time.sleep, lengths))
            return time.monotonic() - began
        context = take_context()
        template = Template(Command(), context.key)
        rows = [pack_params([b"sleep", b"%.4f" % length]) for length in lengths]
        tasks = split_into_submissions(template, rows)
        if form == "distinct":
            tasks = [Submission(template, 1, [row]) for row in rows]
        with closing(Connection.open(self.run)) as connection:
            began = time.monotonic()
            ask(connection, DefineContext(context), Submit(tasks))
            ask(connection, Wait(next_serial()))
            return time.monotonic() - began

    def sleep_and_watch_load(self, *case):
        """Call `sleep`. Return the share of the machine that other programs took meanwhile, and the makespan."""
        before = self._cpu_seconds()
        seconds = self.sleep(*case)
        total, busy, own = (now - then for then, now in zip(before, self._cpu_seconds(), strict=True))
        return max(0.0, busy - own) / total, seconds

    def _cpu_seconds(self):
        """Return the machine's CPU time in all, the part of it that was busy, and the part that this run took."""
        machine = psutil.cpu_times()
        me = psutil.Process()
        own = 0.0
        for process in me, *me.children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                own += cpu_seconds_of(process)
        return sum(machine), machine.user + machine.nice + machine.system + machine.steal, own

    def executor_seconds(self):
        """Return the CPU time of all that the launchers have started."""
        launchers = [psutil.Process(node.pid) for node in self.run.nodes() if node.role == "launcher"]
        return sum(cpu_seconds_of(each) for launcher in launchers for each in launcher.children(recursive=True))


def cpu_seconds_of(process):
    """Return the CPU time of a process, and of the children that it has waited for."""
    times = process.cpu_times()
    return times.user + times.system + times.children_user + times.children_system


@contextmanager
def tree(nodes, cores=CORES, depth=None):
    with tempfile.TemporaryDirectory() as folder:
        pilot = f"local:nodes={nodes},cores={cores}"
        with covey.Ensemble(dir=f"{folder}/run", pilots=[pilot], depth=depth) as ensemble:
            yield Tree(ensemble, nodes, cores)


def load_probe(folder, module):
    """Have the probe count, in a file in this folder, for each new process whose command line names this module."""
    os.environ.update(COVEY_PROBE=folder, COVEY_PROBED=module, PYTHONPATH=str(Path(__file__).parent / "probe"))


def count_for(cores, seconds, most):
    """Return how many tasks fill about two seconds, within `most`, but at least three for each core."""
    return cores * max(3, min(round(2 / seconds), most // cores))


class Measurements:
    """Collects what the real runs show of covey's costs."""

    def __init__(self):
        self.samples = []  # Each says how much the probe's counts and CPU times grew between two of its lines.
        self.startup_seconds = []  # There is one item for each process.
        self.executor_seconds = Counter()  # The key is the form, here and below.
        self.executor_tasks = Counter()

    def measure(self, nodes, cores, depth):
        """Run tasks of every form and length on one tree, with the probe loaded into its processes."""
        with tempfile.TemporaryDirectory() as folder:
            load_probe(folder, "covey.runtime")
            with tree(nodes, cores, depth) as real:
                began = time.monotonic()
                for form, seconds in product(FORMS, FITTED_LENGTHS):
                    self._run_case(real, form, seconds, count_for(nodes * cores, seconds, max(600, 20 * cores)))
            for path in Path(folder).iterdir():
                self._read_probe(path, began)

    def _run_case(self, real, form, seconds, count):
        before = real.executor_seconds()
        # One case submits each task as a block of its own, so that the cost of a block shows.
        real.sleep("distinct" if (form, seconds) == ("table", FITTED_LENGTHS[1]) else form, seconds, count)
        if seconds > BATCH_SECONDS:  # The costs are those of a task that goes to its executor alone.
            self.executor_seconds[form] += real.executor_seconds() - before
            self.executor_tasks[form] += count

    def _read_probe(self, path, began):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        self.startup_seconds.append(lines[0]["all_threads"])
        for earlier, later in pairwise(line for line in lines if line["time"] > began):
            self.samples.append({key: later[key] - earlier.get(key, 0) for key in later})

    def cpu_seconds(self, key):
        """Return one of the CPU times of each sample, less what the probe itself took."""
        return numpy.array([sample[key] - sample.get("probe", 0) for sample in self.samples])

    def seconds_per_task(self, form):
        return self.executor_seconds[form] / self.executor_tasks[form]


def fit(costs_file):
    """Print this machine's costs, and write them to the file if there is one."""
    measured = Measurements()
    # The wide launcher sees many tasks end in one turn, which tells the cost of a task from that of a turn.
    for nodes, cores, depth in (1, 200, 1), (3, 2, 1), (9, 1, 2), (28, 1, 1):
        measured.measure(nodes, cores, depth)
    counts = numpy.array([[sample.get(term, 0) for term in TERMS] for sample in measured.samples], float)
    main_thread = measured.cpu_seconds("main_thread")
    other_threads = measured.cpu_seconds("all_threads") - main_thread
    held = [sum(sample.get(term, 0) * getattr(Costs(), term) for term in HELD_TERMS) for sample in measured.samples]
    main_thread = (main_thread - held).clip(0)
    # The probe counts each packet at both ends.
    threads_counts = numpy.array(
        [[each.get("packet", 0) / 2, each.get("journal_write", 0)] for each in measured.samples]
    )

    costs = dict(zip(TERMS, least_squares(counts, main_thread), strict=True))
    costs["zeromq"], costs["journal_write"] = least_squares(threads_counts, other_threads.clip(0))
    costs |= measure_bulk()
    costs["command"] = measured.seconds_per_task("table")
    costs["function_batch"] = measured.seconds_per_task("map")
    costs["process_startup"] = numpy.median(measured.startup_seconds)
    for name, seconds in costs.items():
        print(f"{name:16}{seconds * 1e6:10.3f} us")
    errors = counts @ [costs[term] for term in TERMS] - main_thread
    print(f"{len(measured.samples)} samples; R squared is {1 - errors.var() / main_thread.var():.3f}")
    if costs_file:
        costs_file.write_text(json.dumps(costs))


def measure_bulk():
    """Return what the client pays for each task of a map, and the root for each byte that passes through it."""
    del os.environ["COVEY_PROBE"]
    count = 200_000
    with tree(4, depth=2) as real:
        began = time.process_time()
        results = real.ensemble.map(bytes, [100] * count)
        submitted = time.process_time()
        assert len(list(results)) == count
        costs = {
            "client_argument": (submitted - began) / count,
            "client_result": (time.process_time() - submitted) / count,
        }
        root = psutil.Process(real.run.nodes()[0].pid)
        began = sum(root.cpu_times()[:2])
        total = sum(map(len, real.ensemble.map(bytes, [4000] * 50_000)))
        return costs | {"byte": (sum(root.cpu_times()[:2]) - began) / total / 2}  # Each comes in, and goes out.


def least_squares(counts, seconds):
    """Return the costs that fit the samples best, none of them negative.

    Each sample is a sum, so its error is taken to grow with the root of its size.
    """
    weights = 1 / numpy.sqrt(seconds + 1e-3)
    kept = numpy.ones(counts.shape[1], bool)
    costs = numpy.zeros(counts.shape[1])
    while True:
        costs[kept] = numpy.linalg.lstsq(counts[:, kept] * weights[:, None], seconds * weights)[0]
        if costs.min() >= 0:
            return costs * seconds.sum() / (counts @ costs).sum()
        worst = costs.argmin()
        kept[worst] = False
        costs[worst] = 0


def simulate_case(nodes, depth, form, seconds, count, costs):
    """Return the simulated outcome of one case, with the same lengths, on as many CPUs as this process may use."""
    workload = synthetic_workload(draw_lengths(count, seconds, spread=SPREAD), form)
    return simulate(workload, Cluster([Capacity(CORES)] * nodes, depth, cpus=len(os.sched_getaffinity(0)), costs=costs))


def check_tree(nodes, depth, repeats, costs):
    """Print a row of the table for each case on so many launchers, and yield the simulator's relative errors."""
    cases = [(form, s, count_for(nodes * CORES, s, 2000)) for form, s in product(FORMS, CHECKED_LENGTHS)]
    with tree(nodes, depth=depth) as real:
        other_loads, makespans = zip(*(real.sleep_and_watch_load(*case) for case in cases * repeats), strict=True)
    for index, (form, seconds, count) in enumerate(cases):
        runs = makespans[index :: len(cases)]
        other_load = numpy.median(other_loads[index :: len(cases)])
        real_seconds = numpy.median(runs)
        outcome = simulate_case(nodes, depth, form, seconds, count, costs)
        error = outcome.makespan_s / real_seconds - 1
        times = " | ".join(f"{each:.2f} s" for each in (outcome.ideal_makespan_s, real_seconds, outcome.makespan_s))
        noise = f"{min(runs):.2f} to {max(runs):.2f} s | {other_load:.0%}"
        if other_load > MAX_OTHER_LOAD:
            noise += " DISTURBED"
        case = f"{nodes} | {depth} | {form} | {seconds:g} s | {count:,}"
        print(f"| {case} | {times} | {error:+.1%} | {noise} |", flush=True)
        yield error


def check(sizes, repeats, costs_file):
    """Print real and simulated makespans side by side, and return 1 if the simulator misses its target."""
    costs = Costs()
    if costs_file:
        costs = msgspec.json.decode(costs_file.read_bytes(), type=Costs)
        if unknown := json.loads(costs_file.read_text()).keys() - set(Costs.__struct_fields__):
            sys.exit(f"{costs_file} has unknown costs ({', '.join(sorted(unknown))}); write it anew with fit")
    print("| launchers | depth | form | task | tasks | ideal | measured | simulated | error | runs | other load |")
    print("|" + " --- |" * 11)
    worst = max(abs(error) for each in product(sizes, (1, 2)) for error in check_tree(*each, repeats, costs))
    print(f"The largest error is {worst:.1%}; the target is {TARGET_ERROR:.0%}.")
    return 1 if worst > TARGET_ERROR else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("fit", "check"))
    parser.add_argument("sizes", nargs="*", type=int, default=[9, 36], help="launchers, for check")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each case, of which the median counts")
    parser.add_argument("--costs", type=Path, help="a file for this machine's costs: fit writes it, and check reads it")
    args = parser.parse_intermixed_args()
    return fit(args.costs) if args.step == "fit" else check(args.sizes, args.repeats, args.costs)


if __name__ == "__main__":
    sys.exit(main())
