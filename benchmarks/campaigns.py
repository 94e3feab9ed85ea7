"""Disturbs the campaigns in examples/campaign, and checks that they come out as if nothing had happened.

  kill     `python campaign.py` gets SIGKILL at random moments, and is started again each time
  detach   the same for the script of `covey run campaign.py --detach`, which covey starts again
  batch    it runs under `covey run --batch` with one-minute jobs; start this on a Slurm head node

The example is copied, and its functions are wrapped so that they log each start and return, and hold a lock meanwhile.
Arguments after -- go to the example. The exit status is 1 if a check fails.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from bisect import bisect
from collections import defaultdict
from contextlib import chdir, suppress
from pathlib import Path
from random import Random

from covey.model.journal_records import Finished
from covey.model.nodes import ROOT
from covey.store.driver_script import read_status
from covey.store.run_directory import RunDir
from covey.store.run_reader import RunReader

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/campaign"
COVEY = [sys.executable, "-m", "covey"]
RUN = "cu3au"

WATCH = """
import fcntl, functools, os, time
import covey
from covey.files.fingerprints import fingerprint

def watched(function):
    @functools.wraps(function)
    def call(*args):
        digest, _ = fingerprint((function.__name__, args))
        with open("calls", "a", buffering=1) as log, open("locks", "a") as locks:
            note = lambda event: log.write(f"{event} {digest} {covey.current().id} {time.time()}\\n")
            try:
                fcntl.lockf(locks, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, int(digest[:14], 16))
            except OSError:
                note("overlap")
            note("start")
            if function.__name__ == "relax":
                time.sleep(float(os.environ.get("PAUSE", 0)))
            result = function(*args)
            note("return")
        return result
    return call
"""


def prepare(folder):
    """Copy the example to a new folder, with its tasks watched."""
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns(RUN, ".*", "__pycache__"))
    (folder / "watch.py").write_text(WATCH)
    for module, names in {"alloy.py": ["relax"], "surrogate.py": ["train", "predict"]}.items():
        with open(folder / module, "a") as file:
            file.write("\nfrom watch import watched\n" + "".join(f"{name} = watched({name})\n" for name in names))
    with open(folder / "alloy.py", "a") as file:  # The search may come upon the reference, which is then no repeat.
        file.write("D0_22 = list(D0_22)\n")
    (folder / "calls").touch()
    return folder


def read_log():
    """Return the event, the call's digest, the task's id and the time of each line."""
    rows = map(str.split, Path("calls").read_text().splitlines())
    return [(event, digest, int(id), float(when)) for event, digest, id, when in rows]


def run_undisturbed(script, random, kills):
    """Return what the script prints, and for some random moments of its run how long the log was then."""
    start = time.time()
    printed = subprocess.check_output([sys.executable, *script], text=True)
    seconds = time.time() - start
    times = sorted(when for _, _, _, when in read_log())
    moments = sorted(start + random.uniform(0, 0.9) * (times[-1] - start) for _ in range(kills))
    line_bytes = os.path.getsize("calls") / len(times)
    print(f"undisturbed: {len(times) // 2:,} calls in {seconds:.0f} s")
    return printed, [bisect(times, moment) * line_bytes for moment in moments]


def await_moment(size, random, is_alive):
    """Wait until the log is so long, and a little more, so that some kills also hit a driver that is catching up."""
    while is_alive() and os.path.getsize("calls") < size:
        time.sleep(0.002)
    time.sleep(random.expovariate(1 / 0.3) if random.random() < 0.5 else 0)


def kill(script, sizes, random):
    kills = 0
    for size in sizes:
        with subprocess.Popen([sys.executable, *script], stdout=subprocess.DEVNULL) as driver:
            await_moment(size, random, lambda: driver.poll() is None)
            driver.kill()
        kills += driver.returncode == -signal.SIGKILL
    return subprocess.check_output([sys.executable, *script], text=True), f"{kills} kills"


def detach(script, sizes, random):
    start_with_covey(script, "--detach")
    killed = set()
    for size in sizes:
        while not (status := read_status(RunDir(RUN))) or (status.pid in killed and status.state == "running"):
            time.sleep(0.01)
        await_moment(size, random, lambda pid=status.pid: os.path.exists(f"/proc/{pid}"))
        if read_status(RunDir(RUN)) == status and status.state == "running":
            with suppress(ProcessLookupError):
                os.kill(status.pid, signal.SIGKILL)
                killed.add(status.pid)
    return await_output(), f"{len(killed)} kills"


def batch(script, sizes, random):
    os.environ["PAUSE"] = "10"  # Simulations then take long enough for the campaign to need several jobs.
    start_with_covey(script, "--batch", "slurm:nodes=2,cores=2,walltime=1m")
    printed = await_output()
    roots, _ = RunDir(RUN).latest(ROOT)
    return printed, f"{roots - 1} jobs"  # The first root has only queued the run.


def start_with_covey(script, *flags):
    path, *arguments = script
    subprocess.run([*COVEY, "run", path, "--dir", RUN, *flags, "--", *arguments], check=True, stdout=subprocess.DEVNULL)


def await_output():
    subprocess.run([*COVEY, "wait", "--dir", RUN], check=True)
    return subprocess.check_output([*COVEY, "logs", "--dir", RUN], text=True, stderr=subprocess.DEVNULL)


def count_repeats():
    """Return how many calls ran beside an equal one, after their task had ended, and after having been cut off."""
    ended_at = {}

    def note_ends(node, path, records):
        for record in records:
            if type(record) is Finished and not record.failure:
                for id, end in enumerate(record.ends, record.first):
                    ended_at[id] = min(end, ended_at.get(id, end))

    RunReader(RunDir(RUN), note_ends, proving=False)
    log = read_log()
    starts = defaultdict(list)
    for event, digest, id, when in log:
        if event == "start":
            starts[digest].append((id, when))
    after_end = cut_off = 0
    for executions in starts.values():
        end = min(ended_at.get(id, time.time()) for id, _ in executions)
        late = sum(when > end for _, when in executions[1:])
        after_end += late
        cut_off += len(executions) - 1 - late
    return sum(event == "overlap" for event, *_ in log), after_end, cut_off


def main():
    trials = {trial.__name__: trial for trial in (kill, detach, batch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", nargs="+", choices=trials)
    parser.add_argument("--steered", action="store_true", help="use steered.py, whose answer may differ a little")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=1)
    words = [*sys.argv[1:], "--"]
    args = parser.parse_args(words[: words.index("--")])
    example = words[words.index("--") + 1 : -1]
    script = ["steered.py" if args.steered else "campaign.py", *example]
    random = Random(args.seed)

    home = Path(tempfile.mkdtemp(prefix="campaigns-", dir=".")).resolve()
    expected, sizes = "", []
    if not args.steered or args.trials != ["batch"]:
        with chdir(prepare(home / "undisturbed")):
            expected, sizes = run_undisturbed(script, random, args.kills)
    is_sound = True
    for name in args.trials:
        with chdir(prepare(home / name)):
            printed, disturbance = trials[name](script, sizes, random)
            overlaps, after_end, cut_off = count_repeats()
        is_same = printed.endswith("they agree\n" if args.steered else expected)
        print(
            f"{name}: {disturbance}; {'the same' if is_same else 'ANOTHER'} answer; {after_end} ended tasks ran again; "
            f"{overlaps} ran twice at once; {cut_off} were cut off and ran again"
        )
        is_sound &= is_same and not after_end and not overlaps
    if not is_sound:
        sys.exit(f"a check has failed; see {home}")
    shutil.rmtree(home)


if __name__ == "__main__":
    main()
