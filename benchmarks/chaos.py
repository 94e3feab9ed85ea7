"""Checks a run on real processes under random SIGKILLs and SIGSTOPs of its workers, launchers, managers and root.

Each task appends its id to one file as it begins, and to another as it ends. Afterwards every id must have ended,
and have one accepted result in the journals. A task may have begun twice only if it was in flight in a worker or a
launcher that was hit. No process may be left.

A second run has jobs of `covey sbatch`, and its Slurm server is hit too. Each job must have been submitted once, and
every rank of its step must have ended, although the job succeeds whatever its `srun` does. No attempt may start a rank
twice.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

import covey
from covey.model.journal_records import Ended
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader

NODES = 8
LOST_AFTER = 3
FAULT_INTERVAL = 1.0  # seconds, on average
PREFETCHED_SECONDS = 0.25  # of work that a launcher has waiting
NAME_PREFIXES = {"worker": "n", "launcher": "n", "manager": "m", "root": "r", "server": "r"}  # of each role's nodes
LINE = "{:9} {:9} {:9}\n"
JOB = """#!/bin/sh
#SBATCH --output=job.out --open-mode=append
srun sh -c 'rank="$SLURM_JOB_NAME $SLURM_PROCID"
    echo $rank $1 >>begun; sleep $0; echo $rank >>ended' $1 $$
echo finished
"""
DRIVER = "for n in $(seq {}); do sbatch -Q -J $n -N $((1 + n % 2)) job.sh {} || exit; sleep {}; done"


class Execution(NamedTuple):
    """The pids of the processes in which a task began or ended."""

    worker: int
    launcher: int


def work(folder, seconds):
    line = LINE.format(covey.current().id, os.getpid(), os.getppid())
    with open(folder / "begun", "a") as file:
        file.write(line)
    time.sleep(seconds)
    with open(folder / "ended", "a") as file:
        file.write(line)


def read_executions(path):
    """Return the executions that `work` has noted in this file, by task id."""
    executions = defaultdict(list)
    for line in path.read_text().splitlines():
        id, worker, launcher = map(int, line.split())
        executions[id].append(Execution(worker, launcher))
    return executions


def run_covey(*args):
    done = subprocess.run([sys.executable, "-m", "covey", *map(str, args)], capture_output=True, text=True)
    assert done.returncode == 0, f"covey {args[0]}: {done.stderr}"


def processes_of(folder):
    """Return the live processes of the chaos run in this folder, which have its path in their environment."""
    everyone = psutil.process_iter(["environ", "status"])
    marked = (process for process in everyone if (process.info["environ"] or {}).get("CHAOS") == str(folder))
    return [process for process in marked if process.pid != os.getpid() and process.info["status"] != "zombie"]


def running_pids(run, role):
    """Return the pids of the run's processes in this role that are alive and not paused."""
    pids = []
    for name, record in run.node_records():
        if name.startswith(NAME_PREFIXES[role]) and record.process.is_alive:
            with suppress(psutil.NoSuchProcess):
                node = psutil.Process(record.process.pid)
                candidates = node.children() if role in ("worker", "server") else [node]
                if role == "server":
                    candidates = [each for each in candidates if "slurm_compat" in " ".join(each.cmdline())]
                pids += [each.pid for each in candidates if each.status() not in ("stopped", "zombie")]
    return pids


class FaultInjector:
    """Kills and pauses a run's processes at random. It wakes the paused ones again, and resumes a killed root."""

    def __init__(self, run, rng, roles):
        self._roles = roles
        self._run = run
        self._rng = rng
        self._paused_until = {}  # by pid
        self.counts = Counter()  # of the faults, by role and signal
        self.hit_pids = set()

    def inject(self, faults, progress):
        """Cause this many faults, and wait until no process is paused. `progress` gives the share of ended tasks."""
        due = time.monotonic() + FAULT_INTERVAL
        while self.counts.total() < faults or self._paused_until:
            time.sleep(0.02)
            self._wake_those_due()
            done = self.counts.total()
            # The faults keep ahead of the work, however slowly this process runs.
            is_due = time.monotonic() >= due or progress() >= 0.8 * (done + 1) / faults
            if done == faults or not is_due:
                continue
            role = self._rng.choice(self._roles)
            number = self._rng.choice((signal.SIGKILL, signal.SIGSTOP))
            if pids := running_pids(self._run, role):
                assert progress() < 1, "the work ended before the faults did"
                with suppress(ProcessLookupError):
                    self._hit(self._rng.choice(pids), role, number)
                due = time.monotonic() + self._rng.uniform(0.5, 1.5) * FAULT_INTERVAL

    def _hit(self, pid, role, number):
        os.kill(pid, number)
        self.counts[role, number.name] += 1
        self.hit_pids.add(pid)
        if number == signal.SIGSTOP:
            self._paused_until[pid] = time.monotonic() + self._rng.uniform(0.2, 2 * LOST_AFTER)
        elif role == "root":
            time.sleep(self._rng.uniform(0.2, 2))
            run_covey("resume", "--dir", self._run.path, "--detach")

    def _wake_those_due(self):
        for pid, until in list(self._paused_until.items()):
            if until < time.monotonic():
                del self._paused_until[pid]
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGCONT)


def check_results(folder, run, tasks):
    """Assert that every task has exactly one accepted result, and that no process has crashed or is left."""
    psutil.wait_procs(processes_of(folder), timeout=10)
    assert not processes_of(folder), "processes are left"
    ids = list(range(1, tasks + 1))
    records = []
    RunReader(run, lambda node, path, frame: records.extend(each for each in frame if isinstance(each, Ended)))
    accepted = [id for record in records if record.failure is None for id in range(record.first, record.end)]
    assert sorted(accepted) == ids, "a task has no accepted result, or two"
    assert "Traceback" not in Path(run / "log").read_text(), "a process has crashed; see the run's log"


def check_repeats(folder, task_seconds, hit_pids):
    """Assert that a fault explains every execution of a task beyond one, and return how many those are."""
    repeats = []
    for executions in read_executions(folder / "begun").values():
        # The execution to blame need not be the earlier: a paused launcher may begin its own when it wakes.
        those_hit_first = sorted(executions, key=hit_pids.isdisjoint)
        repeats += those_hit_first[:-1]
    unexplained = [execution for execution in repeats if hit_pids.isdisjoint(execution)]
    assert not unexplained, f"tasks ran again although neither their worker nor their launcher was hit: {unexplained}"
    # A launcher that wakes after it was replaced may work on the tasks that it has prefetched, until it is told.
    worst = max(Counter(execution.worker for execution in repeats).values(), default=0)
    assert worst <= 2 + PREFETCHED_SECONDS / task_seconds, f"one fault made {worst} tasks run again"
    return len(repeats)


def chaos(folder, tasks, faults, seed):
    """Make the run and check it. Return the faults by role and signal, and the number of repeated executions."""
    run = RunDir(folder / "run")
    ended = folder / "ended"
    ended.touch()
    os.environ.update(CHAOS=str(folder), COVEY_LOST_AFTER=str(LOST_AFTER))
    run_covey("start", "--dir", run.path, "--pilot", f"local:nodes={NODES},cores=1", "--depth", 2)
    task_seconds = 1.1 * faults * FAULT_INTERVAL * NODES / tasks  # so that the work just outlasts the faults
    ens = covey.connect(run.path)
    executor = ens.options(retries=faults)  # A killed worker is a crash, which costs a retry.
    futures = [executor.submit(work, folder, task_seconds) for _ in range(tasks)]
    assert futures[-1].id == tasks
    final_size = tasks * len(LINE.format(0, 0, 0))
    injector = FaultInjector(run, random.Random(seed), ["worker", "launcher", "manager", "root"])
    injector.inject(faults, progress=lambda: ended.stat().st_size / final_size)
    run_covey("wait", "--dir", run.path)
    ens.shutdown()
    run_covey("stop", "--dir", run.path)
    assert sorted(read_executions(folder / "ended")) == list(range(1, tasks + 1)), "an id is missing"
    check_results(folder, run, tasks)
    repeats = check_repeats(folder, task_seconds, injector.hit_pids)
    return injector.counts, f"all {tasks:,} tasks ended once, {repeats} executions were repeated"


def slurm_chaos(folder, jobs, faults, seed):
    """Do the same with Slurm jobs, of which every other one has two nodes. Their driver lives through the faults."""
    run = RunDir(folder / "run")
    begun, ended = folder / "begun", folder / "ended"
    ended.touch()
    (folder / "job.sh").write_text(JOB)
    ranks = {(str(n), str(rank)) for n in range(1, jobs + 1) for rank in range(1 + n % 2)}

    def ended_ranks():
        return {tuple(line.split()) for line in ended.read_text().splitlines()}

    os.environ.update(CHAOS=str(folder), COVEY_LOST_AFTER=str(LOST_AFTER))
    seconds = 1.1 * faults * FAULT_INTERVAL
    line = DRIVER.format(jobs, seconds * NODES / len(ranks), seconds / jobs / 2)
    flags = ["--dir", run.path, "--detach", "--pilot", f"local:nodes={NODES},cores=1", "--depth", "2", "--shell", line]
    with subprocess.Popen([sys.executable, "-m", "covey", "sbatch", *flags], cwd=folder) as driver:
        while not begun.exists() and driver.poll() is None:
            time.sleep(0.02)
        injector = FaultInjector(run, random.Random(seed), ["server", "root", "server", *NAME_PREFIXES])
        injector.inject(faults, progress=lambda: len(ended_ranks()) / len(ranks))
    assert driver.returncode == 0, "a call of sbatch has failed"
    run_covey("wait", "--dir", run.path)
    assert ended_ranks() == ranks, "a job has succeeded without its step"
    starts = begun.read_text().splitlines()
    assert len(set(starts)) == len(starts), "an attempt has started a rank twice"
    check_results(folder, run, jobs)
    return injector.counts, f"all {jobs:,} jobs ended once, {len(starts) - len(ranks)} ranks were repeated"


def run_and_report(make_run, count, options):
    folder = Path(tempfile.mkdtemp(prefix="covey-chaos-"))
    try:
        faults, outcome = make_run(folder, count, options.blows, options.seed)
    except BaseException:
        for process in processes_of(folder):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        print(f"the run is kept in {folder}", file=sys.stderr)
        raise
    shutil.rmtree(folder)
    print(*(f"{count} {number} of a {role}" for (role, number), count in sorted(faults.items())), sep=", ")
    print(f"{outcome}, and no process is left")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=20_000, help="of the first run; 0 leaves that out")
    parser.add_argument("--jobs", type=int, default=200, help="of the second run; 0 leaves that out")
    parser.add_argument("--blows", type=int, default=50, help="how many processes to kill or pause in each run")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    for make_run, count in (chaos, options.tasks), (slurm_chaos, options.jobs):
        if count:
            run_and_report(make_run, count, options)


if __name__ == "__main__":
    main()
