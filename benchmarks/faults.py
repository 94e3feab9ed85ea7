"""Run seeded fault schedules against the real core. See docs/simulation.md."""

import argparse
import sys
import time
import traceback
from collections import Counter

from covey.sim.groups import GroupTrial
from covey.sim.trial import Trial


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed (default: 0)")
    parser.add_argument("end", type=int, nargs="?", default=10_000, help="the seed to stop before (default: 10000)")
    parser.add_argument("--story", action="store_true", help="print all that happens under the first seed")
    parser.add_argument("--calm", action="store_true", help="the same trees and tasks, with no faults")
    parser.add_argument("--groups", action="store_true", help="a group with replicas, in place of ordinary tasks")
    args = parser.parse_args()
    kind = GroupTrial if args.groups else Trial
    if args.story:
        kind(args.first, not args.calm, story=print).run()
        return 0

    began, failed = time.process_time(), 0
    totals, faults = Counter(), Counter()
    for seed in range(args.first, args.end):
        trial = kind(seed, not args.calm)
        try:
            trial.run()
        except Exception as error:
            failed += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {error!r} in {place.name}, line {place.lineno}", flush=True)
        faults += trial.faults.struck
        totals[f"depth {trial.world.settings.depth}"] += 1
        totals["resumes"] += trial.world.root.epoch - 1
        if args.groups:
            totals["answers given again"] += trial.repeated
            continue
        totals["tasks"] += len(trial.checks.ended)
        totals["executions"] += len(trial.checks.executions)
        totals["executions with a team"] += trial.teams.count
        totals["with policies"] += any(trial.world.policies)
    for counts in (totals, faults):
        print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    seconds = time.process_time() - began
    print(f"{args.end - args.first} schedules, {faults.total()} faults, {failed} failed, {seconds:.0f} s of CPU")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
