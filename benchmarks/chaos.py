"""A run on real processes under random SIGKILLs and SIGSTOPs of its workers, launchers, managers and root.

Each task appends its id to a file. Afterwards every id must be there, a task may have run again only if it was in
flight when something that it depended on was hit, and no process may be left.
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress

import psutil

import covey
from covey.store.rundir import RunDir

LOST_AFTER = 3
ROLES = ("worker", "launcher", "manager", "root")


def work(_, path, seconds):
    time.sleep(seconds)
    with open(path, "a") as file:
        file.write(f"{covey.current().id} {os.getpid()} {os.getppid()} {time.time()}\n")


def command(*words):
    return subprocess.run([sys.executable, "-m", "covey", *map(str, words)], capture_output=True, text=True, check=True)


def processes_of(folder):
    found = psutil.process_iter(["environ", "status"])
    marked = (p for p in found if (p.info["environ"] or {}).get("CHAOS") == folder and p.info["status"] != "zombie")
    return [process for process in marked if process.pid != os.getpid()]


def victims(run, role):
    """Those that are alive and not paused."""
    nodes = [(name, presence.process) for name, presence in run.presences() if presence.process.is_alive]
    pids = [process.pid for name, process in nodes if name[0] == {"root": "r", "manager": "m"}.get(role, "n")]
    found = []
    for pid in pids:
        with suppress(psutil.NoSuchProcess):
            family = psutil.Process(pid).children() if role == "worker" else [psutil.Process(pid)]
            found += [each.pid for each in family if each.status() not in ("stopped", "zombie")]
    return found


def chaos(folder, tasks, blows, seed, nodes=8, gap=1.0):
    rng, run, path = random.Random(seed), RunDir(f"{folder}/run"), f"{folder}/ids"
    os.environ.update(CHAOS=folder, COVEY_LOST_AFTER=str(LOST_AFTER))
    command("start", "--dir", run.path, "--pilot", f"local:nodes={nodes},cores=1", "--depth", 2)
    ens = covey.connect(run.path)
    # Long enough that the work outlasts the blows. A killed worker is a crash, which costs a retry.
    seconds = 1.3 * blows * gap * nodes / tasks
    assert [ens.options(retries=blows).submit(work, n, path, seconds) for n in range(tasks)][-1].id == tasks
    dealt, paused, hit = Counter(), {}, set()
    due = time.monotonic() + gap
    while dealt.total() < blows or paused:
        time.sleep(0.02)
        for pid in [pid for pid, until in paused.items() if until < time.monotonic()]:
            del paused[pid]
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)
        role, number = rng.choice(ROLES), rng.choice((signal.SIGKILL, signal.SIGSTOP))
        if dealt.total() == blows or time.monotonic() < due or not (pids := victims(run, role)):
            continue
        assert not os.path.exists(path) or len(ids_in(path)) < tasks, "the work ended before the blows did"
        with suppress(ProcessLookupError):
            os.kill(pid := rng.choice(pids), number)
            dealt[role, number.name] += 1
            hit.add(pid)
            if number == signal.SIGSTOP:
                paused[pid] = time.monotonic() + rng.uniform(0.2, 2 * LOST_AFTER)
            elif role == "root":
                time.sleep(rng.uniform(0.2, 2))
                command("resume", "--dir", run.path, "--detach")
        due = time.monotonic() + rng.uniform(0.5, 1.5) * gap
    command("wait", "--dir", run.path)
    ens.shutdown()
    counts = json.loads(command("status", "--dir", run.path, "--json").stdout)["tasks"]
    command("stop", "--dir", run.path)
    _, left = psutil.wait_procs(processes_of(folder), timeout=10)
    left = [process for process in left if process in processes_of(folder)]

    executions = ids_in(path)
    assert sorted(executions) == list(range(1, tasks + 1)), "an id is missing"
    assert counts["done"] == tasks == sum(counts.values()), counts
    assert not left, f"processes are left: {left}"
    with open(run / "log") as log:
        assert "Traceback" not in log.read(), f"a process has crashed; see {log.name}"
    repeats = [found for runs in executions.values() for found in runs[:-1]]
    innocent = [found for found in repeats if not hit.intersection(found)]
    assert not innocent, f"tasks ran again although neither their worker nor their launcher was hit: {innocent}"
    worst = max(Counter(worker for worker, _ in repeats).values(), default=0)
    assert worst <= 2 + 0.25 / seconds, f"one blow made {worst} tasks run again"
    return dealt, len(repeats)


def ids_in(path):
    """The worker and the launcher of each execution, by task."""
    executions = defaultdict(list)
    with open(path) as file:
        for id, worker, launcher, _ in (line.split() for line in file if line.endswith("\n")):
            executions[int(id)].append((int(worker), int(launcher)))
    return executions


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=20_000)
    parser.add_argument("--blows", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder = tempfile.mkdtemp(prefix="covey-chaos-")
    print(f"in {folder}", file=sys.stderr)
    dealt, repeats = chaos(folder, options.tasks, options.blows, options.seed)
    print(*(f"{count} {number} of a {role}" for (role, number), count in sorted(dealt.items())), sep=", ")
    print(f"all {options.tasks:,} tasks ended once, {repeats} ran a second time, and no process is left")
