"""Measure what a real root pays when the same time is filled with ten times the tasks. See docs/performance.md."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from calibrate import CORES, FORMS, load_probe, simulate_case, tree

from covey.sim.cpu_costs import Costs

DEPTH = 2
TASKS_PER_CORE = 10
MOST_GROWTH = 1.5
MOST_MESSAGE_ERROR = 0.20
MOST_MAKESPAN_ERROR = 0.15


def read_root(folder):
    """Return the messages and the CPU seconds of the root so far, less the probe's own."""
    [path] = Path(folder).iterdir()
    size = path.stat().st_size
    while path.stat().st_size == size:
        time.sleep(0.05)
    line = json.loads(path.read_text().splitlines()[-1])
    return line["messages"], line["all_threads"] - line["probe"]


def measure(real, folder, *case):
    """Return the makespan, and the root's messages and CPU seconds."""
    before = read_root(folder)
    makespan = real.sleep(*case)
    return makespan, *(now - then for then, now in zip(before, read_root(folder), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launchers", type=int, default=128)
    parser.add_argument("--seconds", type=float, default=5, help="the mean length of the longer tasks")
    args = parser.parse_args()
    count = args.launchers * CORES * TASKS_PER_CORE
    cases = [(form, args.seconds / factor, count * factor) for form in FORMS for factor in (1, 10)]
    with tempfile.TemporaryDirectory() as folder:
        load_probe(folder, "covey.runtime.root")
        with tree(args.launchers, depth=DEPTH) as real:
            figures = [measure(real, folder, *case) for case in cases]
    print(
        "| Form | Tasks | Mean length | Ideal | Makespan | Simulated | Root's messages | Simulated | Root's CPU time |"
    )
    print("|" + " --- |" * 9)
    is_met = True
    for (form, seconds, count), (makespan, messages, cpu) in zip(cases, figures, strict=True):
        outcome = simulate_case(args.launchers, DEPTH, form, seconds, count, Costs())
        late, chatty = outcome.makespan_s / makespan - 1, outcome.root_messages / messages - 1
        is_met &= abs(late) <= MOST_MAKESPAN_ERROR and abs(chatty) <= MOST_MESSAGE_ERROR
        times = f"{outcome.ideal_makespan_s:.1f} s | {makespan:.1f} s | {late:+.1%}"
        print(f"| {form} | {count:,} | {seconds:g} s | {times} | {messages:,} | {chatty:+.1%} | {cpu:.2f} s |")
    for form, (_, *few), (_, *many) in zip(FORMS, figures[::2], figures[1::2], strict=True):
        messages, cpu = (more / less for less, more in zip(few, many, strict=True))
        is_met &= max(messages, cpu) < MOST_GROWTH
        print(f"{form}: messages grow by a factor of {messages:.2f}, and CPU time by {cpu:.2f}")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
