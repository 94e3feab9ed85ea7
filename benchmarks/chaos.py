"""A run on real processes under random SIGKILLs and SIGSTOPs of its workers, launchers, managers and root.

Each task appends its id to one file as it begins, and to another as it ends. Afterwards every id must have ended,
and have one accepted result in the journals. A task may have begun twice only if it was in flight in a worker or a
launcher that was hit. No process may be left.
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

import psutil

import covey
from covey.model.journal_records import Ended
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader

NODES = 8
LOST_AFTER = 3
GAP = 1.0  # seconds between blows, on average
ROLES = ("worker", "launcher", "manager", "root")
LINE = "{:9} {:9} {:9}\n"


def work(folder, seconds):
    line = LINE.format(covey.current().id, os.getpid(), os.getppid())
    with open(folder / "begun", "a") as file:
        file.write(line)
    time.sleep(seconds)
    with open(folder / "ended", "a") as file:
        file.write(line)


def executions(path):
    """The worker and the launcher of each, by task."""
    found = defaultdict(list)
    for id, worker, launcher in (map(int, line.split()) for line in path.read_text().splitlines()):
        found[id].append((worker, launcher))
    return found


def command(*words):
    done = subprocess.run([sys.executable, "-m", "covey", *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, f"covey {words[0]}: {done.stderr}"


def processes_of(folder):
    found = psutil.process_iter(["environ", "status"])
    marked = (p for p in found if (p.info["environ"] or {}).get("CHAOS") == str(folder))
    return [process for process in marked if process.pid != os.getpid() and process.info["status"] != "zombie"]


def victims(run, role):
    """Those that are alive and not paused."""
    initial = {"root": "r", "manager": "m"}.get(role, "n")
    found = []
    for name, presence in run.presences():
        if name[0] == initial and presence.process.is_alive:
            with suppress(psutil.NoSuchProcess):
                node = psutil.Process(presence.process.pid)
                family = node.children() if role == "worker" else [node]
                found += [each.pid for each in family if each.status() not in ("stopped", "zombie")]
    return found


def deal(run, blows, rng, progress):
    """Give the blows by kind, and the pids that were hit. `progress` tells what share of the tasks has ended."""
    dealt, paused, hit = Counter(), {}, set()
    due = time.monotonic() + GAP
    while dealt.total() < blows or paused:
        time.sleep(0.02)
        for pid in [pid for pid, until in paused.items() if until < time.monotonic()]:
            del paused[pid]
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
        # The blows keep ahead of the work, however slowly this process runs.
        early = time.monotonic() < due and progress() < 0.8 * (dealt.total() + 1) / blows
        if dealt.total() == blows or early:
            continue
        role, number = rng.choice(ROLES), rng.choice((signal.SIGKILL, signal.SIGSTOP))
        if not (pids := victims(run, role)):
            continue
        assert progress() < 1, "the work ended before the blows did"
        with suppress(ProcessLookupError):
            os.kill(pid := rng.choice(pids), number)
            dealt[role, number.name] += 1
            hit.add(pid)
            if number == signal.SIGSTOP:
                paused[pid] = time.monotonic() + rng.uniform(0.2, 2 * LOST_AFTER)
            elif role == "root":
                time.sleep(rng.uniform(0.2, 2))
                command("resume", "--dir", run.path, "--detach")
        due = time.monotonic() + rng.uniform(0.5, 1.5) * GAP
    return dealt, hit


def check(folder, run, tasks, seconds, hit):
    """Give the number of executions that were repeated."""
    ids = list(range(1, tasks + 1))
    assert sorted(executions(folder / "ended")) == ids, "an id is missing"
    records = []
    RunReader(run, lambda node, path, frame: records.extend(each for each in frame if isinstance(each, Ended)))
    accepted = [id for record in records if record.failure is None for id in range(record.first, record.end)]
    assert sorted(accepted) == ids, "a task has no accepted result, or two"
    assert "Traceback" not in Path(run / "log").read_text(), "a process has crashed; see the run's log"
    # The execution to blame need not be the earlier: a paused launcher may begin its copy when it wakes.
    begun = (sorted(runs, key=hit.isdisjoint) for runs in executions(folder / "begun").values())
    repeats = [found for runs in begun for found in runs[:-1]]
    innocent = [found for found in repeats if not hit.intersection(found)]
    assert not innocent, f"tasks ran again although neither their worker nor their launcher was hit: {innocent}"
    # A launcher that wakes after it was replaced may work on its stock, a quarter of a second's, until it is told.
    worst = max(Counter(worker for worker, _ in repeats).values(), default=0)
    assert worst <= 2 + 0.25 / seconds, f"one blow made {worst} tasks run again"
    return len(repeats)


def chaos(folder, tasks, blows, seed):
    run, ended = RunDir(folder / "run"), folder / "ended"
    ended.touch()
    os.environ.update(CHAOS=str(folder), COVEY_LOST_AFTER=str(LOST_AFTER))
    command("start", "--dir", run.path, "--pilot", f"local:nodes={NODES},cores=1", "--depth", 2)
    seconds = 1.1 * blows * GAP * NODES / tasks
    ens = covey.connect(run.path)
    view = ens.options(retries=blows)  # A killed worker is a crash, which costs a retry.
    assert [view.submit(work, folder, seconds) for _ in range(tasks)][-1].id == tasks
    size = tasks * len(LINE.format(0, 0, 0))
    dealt, hit = deal(run, blows, random.Random(seed), lambda: ended.stat().st_size / size)
    command("wait", "--dir", run.path)
    ens.shutdown()
    command("stop", "--dir", run.path)
    psutil.wait_procs(processes_of(folder), timeout=10)
    assert not processes_of(folder), "processes are left"
    return dealt, check(folder, run, tasks, seconds, hit)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--blows", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="covey-chaos-"))
    try:
        dealt, repeats = chaos(folder, options.tasks, options.blows, options.seed)
    except BaseException:
        for process in processes_of(folder):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        print(f"the run is kept in {folder}", file=sys.stderr)
        raise
    shutil.rmtree(folder)
    print(*(f"{count} {number} of a {role}" for (role, number), count in sorted(dealt.items())), sep=", ")
    print(f"all {options.tasks:,} tasks ended once, {repeats} executions were repeated, and no process is left")


if __name__ == "__main__":
    main()
