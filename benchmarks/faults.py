"""Run seeded fault schedules against the real core. See docs/reference/testing.md."""

import argparse
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from fault_testing.group_scenario import GroupScenario
from fault_testing.long_lived_scenario import LongLivedScenario
from fault_testing.mixed_scenario import MixedScenario
from fault_testing.task_scenario import TaskScenario
from fault_testing.value_scenario import ValueScenario


def coverage_of(
    scenario: TaskScenario | GroupScenario | MixedScenario | ValueScenario | LongLivedScenario,
) -> dict[str, int]:
    """Return counts that show how much a scenario has exercised."""
    tree = scenario.tree
    counts = {f"depth {tree.config.depth}": 1, "resumes": tree.root.incarnation - 1}
    if isinstance(scenario, GroupScenario):
        counts["answers given again"] = scenario.repeated_answers
    elif isinstance(scenario, ValueScenario):
        counts["tasks"] = len(scenario.tasks)
        counts["inputs found lost"] = scenario.missed_inputs
        counts["tasks run again"] = scenario.successes.total() - len(scenario.tasks)
    elif isinstance(scenario, LongLivedScenario):
        counts["calls answered"] = scenario.answered_calls
        counts["attempts that served"] = len(scenario.served)
    elif isinstance(scenario, MixedScenario):
        counts["copies"] = len(scenario.copies)
        counts["copies in blocks"] = scenario.copies_in_blocks
    else:
        counts["tasks"] = len(scenario.checker.ended)
        counts["attempts"] = len(scenario.checker.attempts)
        counts["results in bulk"] = len(scenario.checker.told_in_bulk)
        counts["with successes held at the root"] = 1 if scenario.checker.most_held else 0
        counts["waits timed"] = scenario.delay_checker.checked_waits
        counts["attempts of gangs"] = scenario.gang_checker.gangs_started
        counts["with policies"] = 1 if tree.has_policies else 0
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, nargs="?", default=0, help="the first seed (default: 0)")
    parser.add_argument("end", type=int, nargs="?", default=10_000, help="the seed to stop before (default: 10000)")
    parser.add_argument("--story", action="store_true", help="print all that happens under the first seed")
    parser.add_argument("--calm", action="store_true", help="the same trees and tasks, with no faults")
    kinds = parser.add_mutually_exclusive_group()
    kinds.add_argument("--groups", action="store_true", help="a group with replicas, in place of ordinary tasks")
    kinds.add_argument("--mixed", action="store_true", help="tasks, gangs, replicated tasks and groups together")
    kinds.add_argument("--values", action="store_true", help="functions whose results are lost with their nodes")
    kinds.add_argument("--actors", action="store_true", help="actors and services, and tasks that call them")
    args = parser.parse_args()
    scenario_class = TaskScenario
    if args.groups:
        scenario_class = GroupScenario
    elif args.mixed:
        scenario_class = MixedScenario
    elif args.values:
        scenario_class = ValueScenario
    elif args.actors:
        scenario_class = LongLivedScenario
    if args.story:
        scenario_class(args.first, with_faults=not args.calm, log=print).run()
        return 0

    began = time.process_time()
    failed = 0
    totals = Counter()
    faults = Counter()
    for seed in range(args.first, args.end):
        scenario = scenario_class(seed, with_faults=not args.calm)
        try:
            scenario.run()
        except Exception as error:
            failed += 1
            place = traceback.extract_tb(error.__traceback__)[-1]
            print(f"seed {seed}: {error!r} in {place.name}, line {place.lineno}", flush=True)
        faults += scenario.faults.injected
        totals.update(coverage_of(scenario))
    for counts in (totals, faults):
        print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    seconds = time.process_time() - began
    print(f"{args.end - args.first} schedules, {faults.total()} faults, {failed} failed, {seconds:.0f} s of CPU")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
