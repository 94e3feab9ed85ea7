"""Measure covey's rows of engine.py with this checkout and with another installation of covey, in alternation.

The last column is this checkout's cost divided by the other's, so a figure above 1 is a loss in every row.
"""

import argparse
import sys
from statistics import median

from engine import measure, prepare, show
from rows import ROWS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the interpreter of the other installation, which needs the extra `bench`")
    parser.add_argument("rows", nargs="*", metavar="ROW", help="as for engine.py; by default all without data")
    parser.add_argument("--repeats", type=int, default=5, help="of every trial, on each side (default: 5)")
    options = parser.parse_args()
    prepare()

    names = options.rows or [row.name for row in ROWS if row.covey.trial.script == "trials.py"]
    rows = [row for row in ROWS if row.name in names]
    sides = [sys.executable, options.python]
    results = {(row.covey.trial, python): [] for row in rows for python in sides}
    for turn in range(options.repeats):
        for trial, python in reversed(results) if turn % 2 else results:
            figures = measure(trial, python)
            if figures is None:
                sys.exit(f"{trial.name} failed with {python}")
            results[trial, python].append(figures)
            print(f"{trial.name} {python}: {figures}", file=sys.stderr)

    print("| work | this checkout | the other | cost |\n| --- | --- | --- | --- |")
    for row in rows:
        trial, unit = row.covey.trial, row.covey.unit
        ours, theirs = (median(run[row.covey.key or unit] for run in results[trial, python]) for python in sides)
        cost = theirs / ours if unit == "rate" else ours / theirs
        print(f"| {row.title} | {show(ours, unit)} | {show(theirs, unit)} | {cost:.2f} |")


if __name__ == "__main__":
    main()
