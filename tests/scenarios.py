"""Plays the scripts in slurm/scenarios with whichever sbatch is on the PATH: `python scenarios.py FOLDER [NAME ...]`.

Each scenario leaves FOLDER/NAME.txt, with its exit status, what it printed, and its files. The NAME.txt beside the
script is what Slurm 22.05 gives on the test bed. To renew those, play all scenarios there, and copy the results in.
"""

import difflib
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HOME = Path(__file__).with_name("slurm")
NAMES = sorted(path.stem for path in HOME.glob("scenarios/*.sh"))
FIRST_ID = 70001  # The test bed's Slurm starts here, so that a job's id cannot be taken for any other number.
SLOWEST = "warning-signal"


def command(folder, names=()):
    """Return the argv that plays these scenarios, or all, into a folder."""
    return [sys.executable, __file__, str(folder), *names]


def differences(folder, names=NAMES):
    """Return a diff from what Slurm gave to what is in the folder. It is empty if they agree."""
    diff = []
    for name in names:
        expected = HOME / f"scenarios/{name}.txt"
        actual = Path(folder, f"{name}.txt")
        diff += difflib.unified_diff(_lines(expected), _lines(actual), str(expected), str(actual))
    return "".join(diff)


def _lines(path):
    return path.read_text().splitlines(keepends=True)


def _use_up_small_ids():
    """Under covey, make the next job's id as large as it is on the test bed."""
    if "covey" in subprocess.check_output(["sbatch", "--version"], text=True):
        line = f"scancel $(sbatch --parsable --hold --array=2-{FIRST_ID} --wrap true)"
        subprocess.run(line, shell=True, check=True)


def _play(folder, name):
    """Run one scenario in a new directory, and write its result beside that."""
    workdir = folder / name
    workdir.mkdir(parents=True)
    result = folder / f"{name}.txt"
    timeout = ["timeout", os.environ.get("SCENARIO_SECONDS", "100")]
    argv = [*timeout, "bash", "-c", '. "$0"; . "$1"', HOME / "prelude.sh", HOME / f"scenarios/{name}.sh"]
    with open(result, "w") as output:
        status = subprocess.call(argv, cwd=workdir, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    paths = [path for path in workdir.rglob("*") if path.is_file() and path.suffix not in (".sh", ".py", ".pl")]
    files = sorted(_normalise(f"--- {path.relative_to(workdir)}\n{path.read_text()}", workdir) for path in paths)
    result.write_text("".join([f"status {status}\n", _normalise(result.read_text(), workdir), *files]))


def _normalise(text, workdir):
    """Replace what differs from run to run: ids, hosts, paths, dates and the user's name."""
    text = re.sub(r".*_handle_signal_container.*\n", "", text)  # A race within Slurm can leave this complaint.
    text = re.sub(r"slurmstepd-n\d", "slurmstepd", text)
    text = re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}", "DATE", text)
    text = text.replace(str(workdir), "DIR")
    text = re.sub(r"(?<![1-9])7\d{4}(?!\d)", "ID", text)
    text = re.sub(r"((?<![-\w])|(?<=ID-))n(\d\b|\[[\d,-]+\])", "HOST", text)
    return re.sub(rf" *\b{re.escape(workdir.owner()[:8])}\w*", " USER", text)


def main(folder, *names):
    """Play the scenarios. Those named nodes-* depend on where jobs are placed, so each has the cluster to itself."""
    folder = Path(folder).absolute()
    slowest_first = sorted(names or NAMES, key=lambda name: name != SLOWEST)
    alone = [name for name in slowest_first if name.startswith("nodes")]
    side_by_side = [name for name in slowest_first if name not in alone]
    _use_up_small_ids()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: _play(folder, name), side_by_side))
    for name in alone:
        _play(folder, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
