"""Simulate large runs with `covey simulate`, and print a row for each. See docs/performance.md."""

import argparse
import json
import subprocess
import sys
from typing import NamedTuple

CORES = 102
TASKS_PER_CORE = 10
MOST_MESSAGES = 200_000
MOST_BUSY = 0.3


class Point(NamedTuple):
    """Describes one simulation. A `target` is the share by which its makespan may exceed the ideal one."""

    form: str
    nodes: int
    seconds: float = 1
    depth: int = 2
    spread: float = 0.5
    file_rate: int = 50_000
    target: float | None = None


POINTS = [
    Point("array", 8192, target=0.03),
    Point("table", 2048, target=0.05),
    Point("map", 2048, target=0.05),
    Point("array", 512),
    Point("array", 512, depth=1),
    Point("array", 512, spread=0),
    Point("array", 512, file_rate=1000),
    Point("array", 512, seconds=0.1),
    Point("array", 512, seconds=0.1, depth=1),
    Point("array", 128, seconds=60),
    Point("distinct", 128),
    Point("distinct", 128, seconds=0.1),
]


def simulate(point):
    flags = f"--nodes {point.nodes} --cores {CORES} --tasks {point.nodes * CORES * TASKS_PER_CORE} --json"
    flags += f" --duration {point.seconds} --spread {point.spread} --depth {point.depth} --file-rate {point.file_rate} "
    flags += {"distinct": "--distinct", "map": "--form map --result 100"}.get(point.form, f"--form {point.form}")
    return json.loads(subprocess.check_output([sys.executable, "-m", "covey", "simulate", *flags.split()]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=range(1, len(POINTS) + 1), help="their numbers, from 1")
    args = parser.parse_args()
    print("| Form | Nodes | Mean | Spread | Depth | File rate | Ideal | Makespan | Over ideal |", end=" ")
    print(f"Root's messages | Root busy | Start-up |\n|{' --- |' * 12}")
    is_met = True
    for point in (POINTS[row - 1] for row in args.rows):
        got = simulate(point)
        excess = got["makespan_s"] / got["ideal_makespan_s"] - 1
        if point.target:
            is_met &= excess <= point.target
            is_met &= point.form != "array" or (got["root_messages"] < MOST_MESSAGES and got["root_busy"] < MOST_BUSY)
        cells = [point.form, f"{point.nodes:,}", f"{point.seconds:g} s", f"{point.spread:.0%}", str(point.depth)]
        cells += [f"{point.file_rate:,}", *(f"{got[key]:.4g} s" for key in ("ideal_makespan_s", "makespan_s"))]
        cells += [f"{excess:.1%}", f"{got['root_messages']:,}", f"{got['root_busy']:.0%}", f"{got['startup_s']:.0f} s"]
        print(f"| {' | '.join(cells)} |", flush=True)
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
