"""Plays slurm/scenarios with whichever sbatch is on the PATH: `python scenarios.py FOLDER [NAME ...]`.

Each leaves FOLDER/NAME.txt, with its exit status, what it printed, and its files. A scenario's own NAME.txt is what
Slurm 22.05 gives on the test bed; to renew them, play all there, and copy them in.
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
FIRST_ID = 70001


def command(folder, names=()):
    return [sys.executable, __file__, str(folder), *names]


def differences(folder, names=NAMES):
    lines = []
    for name in names:
        paths = HOME / f"scenarios/{name}.txt", Path(folder, f"{name}.txt")
        lines += difflib.unified_diff(*(path.read_text().splitlines(True) for path in paths), *map(str, paths))
    return "".join(lines)


def _pass_small_ids():
    """So that a job's id cannot be taken for any other number. The test bed's Slurm starts at FIRST_ID."""
    if "covey" in subprocess.check_output(["sbatch", "--version"], text=True):
        line = f"scancel $(sbatch --parsable --hold --array=2-{FIRST_ID} --wrap true)"
        subprocess.run(line, shell=True, check=True)


def _play(folder, name):
    (place := folder / name).mkdir(parents=True)
    words = ["bash", "-c", '. "$0"; . "$1"', HOME / "prelude.sh", HOME / f"scenarios/{name}.sh"]
    with open(log := folder / f"{name}.txt", "w") as output:
        status = subprocess.call(
            ["timeout", os.environ.get("SCENARIO_SECONDS", "100"), *words],
            cwd=place,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    files = [path for path in place.rglob("*") if path.is_file() and path.suffix not in (".sh", ".py", ".pl")]
    parts = sorted(_general(f"--- {path.relative_to(place)}\n{path.read_text()}", place) for path in files)
    log.write_text("".join([f"status {status}\n", _general(log.read_text(), place), *parts]))


def _general(text, place):
    """Without ids, hosts, paths, dates, the user's name, and a complaint that a race in Slurm can leave."""
    text = re.sub(r"slurmstepd-n\d", "slurmstepd", re.sub(r".*_handle_signal_container.*\n", "", text))
    text = re.sub(r"\d{4}-\d\d-\d\dT[\d:]{8}", "DATE", text)
    text = re.sub(r"(?<![1-9])7\d{4}(?!\d)", "ID", text.replace(str(place), "DIR"))
    text = re.sub(r"((?<![-\w])|(?<=ID-))n(\d\b|\[[\d,-]+\])", "HOST", text)
    return re.sub(rf" *\b{re.escape(place.owner()[:8])}\w*", " USER", text)


def main(folder, *names):
    """Those that begin with "nodes" depend on where jobs are placed, so each has the cluster to itself."""
    folder, names = Path(folder).absolute(), sorted(names or NAMES, key=lambda name: name != "warning-signal")
    _pass_small_ids()
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: _play(folder, name), [name for name in names if not name.startswith("nodes")]))
    for name in names:
        if name.startswith("nodes"):
            _play(folder, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
