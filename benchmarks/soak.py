"""Runs one campaign with all of covey's features, on six kinds of site at once, while its parts are killed at random.

python tests/cluster/testbed once python benchmarks/soak.py

soak_campaign.py is the campaign, and soak_faults.py has the sites and the kills. A kill resets a process's memory,
which would hide a leak. So for the middle of the run, the root, the driver, a manager, a launcher and a volunteer are
spared, and their growth is measured there. The exit status is 1 if a check fails, and the run is then kept.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from itertools import islice
from pathlib import Path
from random import Random
from statistics import median

import soak_campaign
from soak_faults import PILOTS, SHARED, SPARED_HOST, SPARED_NODES, Bed, Kills, is_volunteer

from covey.model.journal_records import Ended
from covey.store.driver_script import read_status
from covey.store.run_reader import RunReader

import software  # isort: skip  # soak_faults has put the tests on the path.

LOST_AFTER = 10
KILL_INTERVAL = 15.0  # This is the mean, in seconds.
SAMPLE_INTERVAL = 30.0
STALL_SECONDS = 240  # The run has failed if a walker takes no step for so long.
SPARED = (0.1, 0.7)  # This stretch of the time has no kill of the watched processes,
MEASURED = (0.2, 0.7)  # and by this one they have warmed up.
LEAST_MINUTES = 15  # A shorter run is still warming up, since stores keep their copies for two minutes.

MEBIBYTE = 1 << 20
ALLOWED_GROWTH = {"memory": 2 * MEBIBYTE, "descriptors": 8, "threads": 2}  # This is for one process.
ALLOWED_SHARE = 0.25  # The sums over all hosts swing with the kills, and may grow by this share.


def take_sample(bed):
    """Return each measure of the watched processes, and of all hosts together, under a pair of names."""
    hosts = {host: bed.census(host) for host in ("head", *bed.nodes)}
    everyone = [process for census in hosts.values() for process in census["processes"]]
    sample = {("all hosts", measure): sum(each[measure] for each in everyone) for measure in ALLOWED_GROWTH}
    sample["all hosts", "processes"] = len(everyone)
    sample["all hosts", "/dev/shm"] = sum(census["shared_memory"] for census in hosts.values())

    pids = {node.pid: node.role for node in bed.run_dir.nodes() if node.name in ("root", *SPARED_NODES)}
    pids[read_status(bed.run_dir).pid] = "driver"
    watched = {pids[each["pid"]]: each for each in hosts["head"]["processes"] if each["pid"] in pids}
    for volunteer in filter(is_volunteer, hosts[SPARED_HOST]["processes"]):
        watched["volunteer"] = volunteer
    for role, process in watched.items():
        sample |= {(role, measure): process[measure] for measure in ("pid", *ALLOWED_GROWTH)}
    counts = bed.run_dir.latest_counts()
    sample["run", "tasks"] = counts.done if counts else 0
    with open("samples.jsonl", "a") as file:
        print(json.dumps({"time": time.time(), **{" ".join(key): sample[key] for key in sample}}), file=file)
    return sample


def read_answers(path):
    return [tuple(map(int, line.split())) for line in Path(path).read_text().splitlines()]


class Watchdog:
    """Fails the run if one of the walkers stands still."""

    def __init__(self):
        self._last = dict.fromkeys(range(soak_campaign.WALKERS), (-1, time.monotonic()))

    def look(self):
        for walker, step, _ in read_answers("answers") if os.path.exists("answers") else ():
            if step > self._last[walker][0]:
                self._last[walker] = step, time.monotonic()
        for walker, (step, since) in self._last.items():
            assert time.monotonic() < since + STALL_SECONDS, f"walker {walker} is stuck in step {step + 1}"


def disturb(bed, kills, random, seconds):
    """Kill and take samples for so long. Return the samples of the measured stretch."""
    began = next_sample = time.monotonic()
    next_kill = began + KILL_INTERVAL
    watchdog = Watchdog()
    samples = []
    while (share := (time.monotonic() - began) / seconds) < 1:
        assert bed.run_dir.has_live_root(), "the run has ended too soon"
        bed.keep_volunteers()
        if time.monotonic() >= next_sample:
            watchdog.look()
            sample = take_sample(bed)
            samples += [sample] if MEASURED[0] <= share < MEASURED[1] else []
            next_sample = time.monotonic() + SAMPLE_INTERVAL
        if time.monotonic() >= next_kill:
            kills.strike(is_sparing=SPARED[0] <= share < SPARED[1])
            next_kill = time.monotonic() + random.expovariate(1 / KILL_INTERVAL)
        time.sleep(0.2)
    bed.keep_volunteers()
    return samples


def check_answers(bed):
    """Assert that each result which a driver has seen is right, and that each call has had exactly one task."""
    seen = defaultdict(set)
    for walker, step, seed in read_answers("answers"):
        seen[walker, step].add(seed)
    ends = read_answers("run/driver/stdout")
    assert [walker for walker, _, _ in ends] == list(range(soak_campaign.WALKERS)), "the driver has not finished"
    tasks = soak_campaign.LONG_LIVED
    for walker, steps, last_seed in ends:
        for step, (seed, count) in enumerate(islice(soak_campaign.serial_walk(walker), steps)):
            assert seen[walker, step] == {seed}, f"step {step} of walker {walker} gave {seen[walker, step]}, not {seed}"
            tasks += count
        assert last_seed == seed
    counts = bed.run_dir.latest_counts()
    assert (counts.state, counts.done, counts.cancelled) == ("done", tasks, 0), f"expected {tasks} tasks, got {counts}"
    print(f"{sum(steps for _, steps, _ in ends):,} steps of {tasks:,} tasks agree with the serial computation")


def check_no_failure(bed):
    """`covey resume` tries failed tasks again, and a driver that crashes is restarted. Neither may have been needed."""
    failed = []

    def note_failures(node, path, records):
        failed.extend(record for record in records if type(record) is Ended and record.failure)

    RunReader(bed.run_dir, note_failures)
    assert not failed, f"{len(failed)} tasks have failed, first {failed[0]}"
    assert "the script exited" not in Path("run/log").read_text(), "the driver has crashed; see run/driver/stderr"
    for path in ("run/log", "volunteers.log", *Path("run/pilots").glob("*.log")):
        assert "Traceback" not in Path(path).read_text(errors="replace"), f"a process has crashed; see {path}"


def report_growth(samples):
    """Print each measure early and late in the samples. Return the measures that have grown.

    Most are compared by the medians of the first and the last quarter. Descriptors and the sums over all hosts are
    compared by the maxima of the two halves, since killing a worker or a host lowers them for minutes.
    """
    grown = []
    for key in sorted({key for sample in samples for key in sample}):
        who, measure = key
        values = [sample[key] for sample in samples if key in sample]
        if measure == "pid":
            assert len(set(values)) == 1, f"the {who} was restarted while it was being watched"
            continue
        summary, parts = (max, 2) if measure == "descriptors" or who == "all hosts" else (median, 4)
        count = max(1, len(values) // parts)
        first, last = summary(values[:count]), summary(values[-count:])
        unit, name = (MEBIBYTE, "MiB") if measure in ("memory", "/dev/shm") else (1, "")
        print(f"{who:10} {measure:12} {first / unit:9.1f} {last / unit:9.1f} {name}")
        if who != "run" and last - first > (ALLOWED_SHARE * first if who == "all hosts" else ALLOWED_GROWTH[measure]):
            grown.append(f"{measure} of {who}")
    return grown


def soak(home, minutes, seed):
    os.mkdir("files")
    os.environ["COVEY_LOST_AFTER"] = str(LOST_AFTER)
    bed = Bed(home)
    image = software.sandbox()
    image.parent.chmod(0o755)
    # The driver must not find the time up before the last kill, since it would then end the run.
    end = time.time() + 60 * minutes + 30
    arguments = [end, software.environment_with_mpi(), image, *software.apptainer_setup()]
    flags = ["--dir=run", "--detach", "--depth=2", *(f"--pilot={spec}" for spec in PILOTS)]
    bed.covey("run", soak_campaign.__file__, *flags, "--", *arguments)

    kills = Kills(bed, Random(seed))
    samples = disturb(bed, kills, Random(seed), 60 * minutes)
    print(f"{kills.counts.total()} kills:", ", ".join(f"{count} {kind}" for kind, count in kills.counts.most_common()))
    bed.until(bed.run_dir.has_ended, STALL_SECONDS)
    grown = report_growth(samples)
    check_no_failure(bed)
    check_answers(bed)
    bed.await_nothing_left()
    print("no task has failed, and no process or job is left")
    if minutes >= LEAST_MINUTES:
        assert not grown, f"these have grown: {', '.join(grown)}"
        assert set(kills.counts) == set(Kills.KINDS), "some kind of kill has never found a victim"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=float, default=30, help=f"growth is judged from {LEAST_MINUTES} on")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", action="store_true", help="keep the run, its kills and its samples in any case")
    args = parser.parse_args()
    if os.uname().nodename != "head" or not os.path.isdir(SHARED):
        parser.error("this needs a new test bed; start it with `tests/cluster/testbed once`")
    home = Path(tempfile.mkdtemp(prefix="covey-soak-"))
    home.chmod(0o755)
    os.chdir(tempfile.mkdtemp(dir=SHARED))
    os.chmod(".", 0o755)
    is_kept = True
    try:
        soak(home, args.minutes, args.seed)
        is_kept = args.keep
    finally:
        if is_kept:  # The shared folder ends with the test bed.
            subprocess.run(["cp", "-a", ".", home / "work"])
            print(f"the run is kept in {home}/work", file=sys.stderr)
        else:
            shutil.rmtree(home)


if __name__ == "__main__":
    main()
