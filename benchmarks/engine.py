"""Measure covey and its peers side by side, and print a Markdown table. docs/performance.md gives the methods."""

import argparse
import compileall
import ctypes
import json
import math
import os
import platform
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median

import psutil
from contestants import NETWORKED, WORKERS
from isolation import is_isolated, isolate
from rows import LABELS, ROWS, Figure

_HERE = Path(__file__).resolve().parent
_PATH = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
_PACKAGES = {"covey": "covey", "ray": "ray", "parsl": "parsl", "dask": "distributed"}
_PAGE, _MARK = _HERE.parent / "docs/performance.md", "<!-- make bench -->\n"
_TRIAL_TIMEOUT = 240
_PR_SET_CHILD_SUBREAPER = 36


def _version(contestant):
    with suppress(KeyError, PackageNotFoundError):
        return version(_PACKAGES[contestant])


def _why_absent(contestant):
    if contestant in NETWORKED and not is_isolated():
        return "it runs only in a loopback-only network namespace, and none could be made"
    if contestant not in ("pool", "loop") and not _version(contestant) and not shutil.which(contestant, path=_PATH):
        return "it is not installed"


def _end_descendants():
    """Nothing of one trial may run on into the next."""
    while processes := psutil.Process().children(recursive=True):
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        os.wait()


def prepare():
    """Leave the network, and become the parent of whatever a trial leaves behind."""
    isolate()
    # pip has compiled the peers. A checkout under PYTHONDONTWRITEBYTECODE would be compiled anew in every process.
    compileall.compile_dir(_HERE.parent / "src", quiet=2)
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def measure(trial, python=sys.executable):
    """Run a trial in a fresh process and a fresh directory, and return its figures, or None if it failed."""
    argv = [python, _HERE / trial.script, trial.name, trial.contestant, str(trial.count)]
    env = os.environ | {"PATH": os.path.dirname(python) + os.pathsep + os.environ["PATH"], "PYTHONPATH": str(_HERE)}
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "w+", errors="replace") as log:
        process = subprocess.Popen(argv, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        signal.signal(signal.SIGALRM, lambda *_: process.kill())
        signal.alarm(_TRIAL_TIMEOUT)
        try:
            while os.wait()[0] != process.pid:  # Adopted orphans are reaped on the way.
                pass
        finally:
            signal.alarm(0)
            _end_descendants()
        with suppress(FileNotFoundError):
            return json.loads(Path(folder, "figures.json").read_text())
        log.seek(0)
        print(log.read()[-3000:], file=sys.stderr)


def _run(trials, repeats):
    """Round after round of all trials, every other one backwards, so that a drifting machine favours nobody."""
    results = {trial: [] for trial in trials}
    for turn in range(repeats or max((trial.repeats for trial in trials), default=0)):
        for trial in reversed(trials) if turn % 2 else trials:
            if turn < (repeats or trial.repeats) and None not in results[trial]:
                start = time.monotonic()
                results[trial].append(figures := measure(trial))
                said = ", ".join(f"{key} {value:.6g}" for key, value in figures.items()) if figures else "FAILED"
                took = time.monotonic() - start
                print(f"{trial.name} {trial.contestant} {trial.count}: {said} (in {took:.0f} s)", file=sys.stderr)
    return results


def show(value, unit):
    if value == math.inf:
        return "none found"
    if unit == "rate":
        return f"{float(f'{value:.3g}'):,.0f}/s"
    scales = {
        "seconds": [(1, " s"), (1e-3, " ms"), (1e-6, " µs")],
        "bytes": [(1e6, " MB"), (1e3, " KB"), (1, " B")],
        "share": [(0.01, "%")],
    }[unit]
    scale, suffix = next((pair for pair in scales if value >= pair[0]), scales[-1])
    return f"{value / scale:.3g}{suffix}"


def _cells(row, results):
    def value(figure):
        if not isinstance(figure, Figure):
            return figure
        runs = results.get(figure.trial)
        return median(run[figure.key or figure.unit] for run in runs) if runs and all(runs) else None

    def text(figure):
        if (number := value(figure)) is not None:
            return show(number, row.covey.unit)
        return "failed" if figure.trial in results else "not run"

    def labelled(figure):
        label = figure.label or LABELS[figure.trial.contestant] if isinstance(figure, Figure) else "limit"
        return f"{label}: {text(figure)}"

    if isinstance(row.base, tuple):
        fastest, *slower = sorted(row.base, key=lambda figure: value(figure) or math.inf)
        row = replace(row, base=fastest, peers=(*slower, *row.peers))
    higher = row.covey.unit == "rate"
    shown = verdict = ""
    if None not in (ours := value(row.covey), base := value(row.base)):
        ratio = ours / base
        shown = f"{ratio:.3g}" if math.isfinite(ours + base) else ""
        if row.target:
            verdict = "met" if (ratio >= row.target if higher else ratio <= row.target) else "missed"
    peers = ", ".join(labelled(peer) for peer in row.peers if peer.trial in results)
    target = f"{'≥' if higher else '≤'} {row.target:.3g}" if row.target else ""
    return row.title, text(row.covey), labelled(row.base), shown, target, verdict, peers


def _table(rows, results, left_out=()):
    """Return the table as Markdown, without the columns that are named."""
    header = ("work", "covey", "against", "ratio", "target", "result", "other peers")
    grid = (header, ["---"] * len(header), *(_cells(row, results) for row in rows))
    columns = [number for number, title in enumerate(header) if title not in left_out]
    lines = "".join(f"| {' | '.join(cells[number] for number in columns)} |\n" for cells in grid)
    ran = dict.fromkeys(trial.contestant for trial in results)
    versions = "".join(f", {LABELS[name]} {_version(name)}" for name in ran if name in _PACKAGES)
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()})"
    return f"{lines}\n{WORKERS} workers on {cores}, Python {platform.python_version()}{versions}.\n"


def _write(table):
    before, _, after = _PAGE.read_text().split(_MARK)
    _PAGE.write_text(_MARK.join([before, table, after]))


def main():
    names = list(dict.fromkeys(row.name for row in ROWS))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(names)}; by default all")
    parser.add_argument("--only", type=lambda text: text.split(","), default=LABELS, help=f"some of {','.join(LABELS)}")
    parser.add_argument("--repeats", type=int, help="of every trial, in place of each one's own number")
    parser.add_argument("--write", action="store_true", help="also put the table in docs/performance.md")
    options = parser.parse_args()
    if options.write and (options.rows or options.only is not LABELS):
        parser.error("--write is for the whole table")
    if unknown := {*options.rows} - {*names} or {*options.only} - {*LABELS}:
        parser.error(f"unknown: {', '.join(unknown)}; see --help")
    prepare()

    rows = [row for row in ROWS if row.name in (options.rows or names)]
    trials = [figure.trial for row in rows for figure in row.figures if figure.trial.contestant in options.only]
    absent = {trial.contestant: why for trial in trials if (why := _why_absent(trial.contestant))}
    for contestant, why in absent.items():
        print(f"leaving out {LABELS[contestant]}: {why}", file=sys.stderr)
    results = _run([trial for trial in dict.fromkeys(trials) if trial.contestant not in absent], options.repeats)
    print(_table(rows, results), end="")
    failed = any(None in runs for runs in results.values())
    if options.write and not failed:
        _write(_table(rows, results, left_out=("target", "result")))
    return failed


if __name__ == "__main__":
    sys.exit(main())
