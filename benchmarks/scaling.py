"""Study weak and strong scaling with `covey simulate`. See docs/performance.md.

Each point is kept in docs/figures/scaling.csv as soon as it is known, and is not simulated again. Delete that file to
start over.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from threading import Lock
from typing import NamedTuple

RESULTS = Path(__file__).parents[1] / "docs/figures/scaling.csv"
CORES = 102
WEAK_TASKS_PER_CORE = 10
STRONG_TASKS = 208_896
FIGURES = "makespan_s", "efficiency", "startup_s", "root_messages", "root_busy", "cpu_s", "peak_gb"
COLOUR_AND_MARKER = {1: "C0o", 2: "C1s", 3: "C2^"}  # The key is the depth.
LINE_STYLE = {"array": "-", "distinct": ":"}


class Point(NamedTuple):
    """Describes one simulation of a study."""

    study: str
    form: str
    seconds: float
    depth: int
    nodes: int

    @property
    def tasks(self):
        return self.nodes * CORES * WEAK_TASKS_PER_CORE if self.study == "weak" else STRONG_TASKS


GRID = [
    *map(Point._make, product(["weak"], ["array", "distinct"], [0.1, 1, 60], [1, 2, 3], [2, 32, 128, 512, 2048, 8192])),
    *map(Point._make, product(["strong"], ["array"], [1, 60], [1, 2], [64, 128, 256, 512, 1024, 2048])),
]


def read():
    """Return the figures of each point that has been simulated."""
    if not RESULTS.exists():
        return {}
    with RESULTS.open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    return {
        Point(study, form, float(seconds), int(depth), int(nodes)): dict(zip(FIGURES, map(float, rest), strict=True))
        for study, form, seconds, depth, nodes, *rest in rows
    }


def write(results):
    RESULTS.parent.mkdir(exist_ok=True)
    with RESULTS.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Point._fields, *FIGURES])
        for point in filter(results.__contains__, GRID):
            writer.writerow([*point, *(f"{results[point][name]:.7g}" for name in FIGURES)])


def measure(point):
    """Simulate a point, and return its figures with the CPU time and the memory that the simulation took."""
    flags = f"--nodes {point.nodes} --cores {CORES} --tasks {point.tasks} --duration {point.seconds} --json"
    flags += f" --depth {point.depth}"
    if point.form == "distinct":
        flags += " --distinct"
    with subprocess.Popen([sys.executable, "-m", "covey", "simulate", *flags.split()], stdout=subprocess.PIPE) as child:
        printed = child.stdout.read()
        _, _, usage = os.wait4(child.pid, 0)
    cost = {"cpu_s": round(usage.ru_utime + usage.ru_stime, 1), "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2)}
    return json.loads(printed) | cost


def tables(results):
    """Yield the lines of a Markdown table of efficiencies for each study."""
    for study in "weak", "strong":
        points = [point for point in GRID if point.study == study]
        sizes = sorted({point.nodes for point in points})
        yield f"\n| form | task | depth | {' | '.join(f'{n:,}' for n in sizes)} |\n|{' --- |' * (3 + len(sizes))}"
        for row in (point for point in points if point.nodes == sizes[0]):
            found = (results.get(row._replace(nodes=nodes)) for nodes in sizes)
            cells = " | ".join(f"{each['efficiency']:.1%}" if each else "-" for each in found)
            yield f"| {row.form} | {row.seconds:g} s | {row.depth} | {cells} |"


def verdicts(results):
    """Yield whether each target is met, and a line that says so. They are for an array on 8,192 nodes at depth 2."""
    for seconds, least in (60, 0.99), (1, 0.90):
        if got := results.get(Point("weak", "array", seconds, 2, 8192)):
            met = (
                got["efficiency"] >= least and got["root_messages"] < 1e5 and got["cpu_s"] < 600 and got["peak_gb"] < 8
            )
            figures = ", ".join(f"{name} {got[name]:g}" for name in FIGURES)
            yield met, f"8,192 nodes, {seconds} s: {figures}: {'met' if met else 'MISSED'}"


def plot(results):
    """Draw each study as an SVG file beside the results."""
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "covey", "font.size": 9})
    for study in "weak", "strong":
        points = [point for point in GRID if point.study == study and point in results]
        lengths = sorted({point.seconds for point in points})
        sizes = sorted({point.nodes for point in points})
        figure = Figure((3 * len(lengths) + 1.4, 3), layout="constrained")
        panels = figure.subplots(1, len(lengths), sharey=True, squeeze=False)[0]
        for panel, seconds in zip(panels, lengths, strict=True):
            for form, depth in sorted({(point.form, point.depth) for point in points}):
                line = [each for each in points if (each.form, each.seconds, each.depth) == (form, seconds, depth)]
                style = COLOUR_AND_MARKER[depth] + LINE_STYLE[form]
                values = [100 * results[point]["efficiency"] for point in line]
                panel.plot([point.nodes for point in line], values, style, ms=3.5, label=f"{form}, depth {depth}")
            panel.set(title=f"{seconds:g} s tasks", xlabel="nodes", xscale="log", ylim=(0, 104))
            panel.set_xticks(sizes, [str(size) for size in sizes])
            panel.minorticks_off()
            panel.grid(alpha=0.3)
        panels[0].set_ylabel("efficiency (%)")
        figure.suptitle(f"{study.capitalize()} scaling on nodes of {CORES} cores (simulated)")
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
        figure.savefig(RESULTS.with_name(f"{study}.svg"), metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, kind in zip(Point._fields, (str, str, float, int, int), strict=True):
        choices = sorted({getattr(point, name) for point in GRID})
        parser.add_argument(f"--{name}", type=kind, nargs="+", choices=choices, default=choices)
    parser.add_argument("-j", "--jobs", type=int, default=1, help="simulations at once")
    parser.add_argument("--show", action="store_true", help="simulate nothing: print the tables and draw the plots")
    args = parser.parse_args()
    results = read()
    lock = Lock()

    def add(point):
        figures = measure(point)
        with lock:
            results.update(read() | {point: figures})  # Another run of this script may have added some.
            write(results)
            print(*point, *(f"{name}={figures[name]:g}" for name in FIGURES), file=sys.stderr)

    wanted = [p for p in GRID if all(value in getattr(args, name) for name, value in p._asdict().items())]
    if not args.show:
        missing = sorted(set(wanted) - set(results), key=lambda point: (point.tasks, point))
        with ThreadPoolExecutor(args.jobs) as pool:
            list(pool.map(add, missing))
    checked = list(verdicts(results))
    print(*tables(results), "", *(line for _, line in checked), sep="\n")
    if args.show:
        plot(results)
    return 0 if all(met for met, _ in checked) else 1


if __name__ == "__main__":
    sys.exit(main())
