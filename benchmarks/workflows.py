"""Measure what planning costs and what it gains: `workflows.py [planning] [running] [simulated] [replays]`.

docs/performance.md gives the method. `planning` wants `snakemake` on PATH. The last two read ../shared/workflows.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from isolation import isolate

from covey.formats.detect_format import read_file
from covey.model.task_spec import Template
from covey.planner.graph import Graph

COVEY = [sys.executable, "-m", "covey"]
SAMPLES = Path(__file__).resolve().parents[2] / "shared/workflows"

FLOW = """tasks:
  make: {run: "echo {i} > a/{i}", sweep: {i: 1-HALF}, outputs: "a/{i}"}
  copy: {run: "cp a/{i} b/{i}", sweep: {i: 1-HALF}, inputs: "a/{i}", outputs: "b/{i}"}
"""
SNAKEFILE = """rule all:
    input: expand("b/{i}", i=range(1, HALF + 1))
rule make:
    output: "a/{i}"
    shell: "echo {wildcards.i} > {output}"
rule copy:
    input: "a/{i}"
    output: "b/{i}"
    shell: "cp {input} {output}"
"""
DAX = """<job id="m{i}" name="touch"><argument>a{i}</argument><uses name="a{i}" link="output" transfer="false"/></job>
<job id="c{i}" name="cp"><argument>a{i} b{i}</argument>
<uses name="a{i}" link="input"/><uses name="b{i}" link="output"/></job>
"""
PEGASUS = """- type: job
  name: touch
  id: m{i}
  arguments: [a{i}]
  uses:
  - {{lfn: a{i}, type: output, stageOut: false}}
- type: job
  name: cp
  id: c{i}
  arguments: [a{i}, b{i}]
  uses:
  - {{lfn: a{i}, type: input}}
  - {{lfn: b{i}, type: output, stageOut: true}}
"""


def measure(*argv):
    """Run a command, and return its seconds, CPU seconds and peak megabytes."""
    start = time.perf_counter()
    process = subprocess.Popen(argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, argv
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def planning(repeats):
    commands = {}
    for count in 10_000, 100_000:
        numbers = range(count // 2)
        for kind, text in {
            "covey's YAML": FLOW.replace("HALF", str(count // 2)),
            "DAX": f'<adag version="3.6">{"".join(DAX.format(i=i) for i in numbers)}</adag>',
            "Pegasus YAML": f"pegasus: '5.0'\njobs:\n{''.join(PEGASUS.format(i=i) for i in numbers)}",
        }.items():
            name = f"flow-{len(commands)}"
            Path(name).write_text(text)
            commands[kind, count] = [*COVEY, "plan", name]
    if shutil.which("snakemake"):
        Path("Snakefile").write_text(SNAKEFILE.replace("HALF", "5000"))
        commands["Snakemake", 10_000] = ["snakemake", "--dry-run", "--quiet", "all", "--cores", "2"]
    rounds = [{key: measure(*argv) for key, argv in commands.items()} for _ in range(repeats)]
    figures = {key: [median(each[key][at] for each in rounds) for at in range(3)] for key in commands}
    print("| Planner | Tasks | Seconds | CPU seconds | MB | Against |\n| --- | --- | --- | --- | --- | --- |")
    for (kind, count), (seconds, cpu, size) in sorted(figures.items()):
        peer = figures.get(("Snakemake", count)) if kind != "Snakemake" else None
        memory = ""  # A small process's peak is that of this one, from which it was forked.
        against = f"{peer[0] / seconds:.1f} times as fast as Snakemake" if peer else ""
        if count > 10_000:
            memory = f"{size:.0f}"
            against = f"{seconds / figures[kind, 10_000][0]:.1f} times as long as 10,000"
        print(f"| {kind} | {count:,} | {seconds:.2f} | {cpu:.2f} | {memory} | {against} |")


def running(repeats):
    """The same commands with and without their files declared, each time in a new folder."""
    with_files = FLOW.replace("HALF", "2000")
    plain = re.sub(r", outputs.*", "}", re.sub(r", inputs.*", ", after: make}", with_files))
    figures = {"with files": [], "without": [], "reused": []}
    for _ in range(repeats):
        for kind, text in ("without", plain), ("with files", with_files):
            with tempfile.TemporaryDirectory(dir=".") as folder, contextlib.chdir(folder):
                os.mkdir("a"), os.mkdir("b"), Path("flow.yaml").write_text(text)
                figures[kind].append(measure(*COVEY, "run", "-j2", "flow.yaml"))
                assert Path("b/2000").read_text() == "2000\n"
                if kind == "with files":
                    figures["reused"].append(measure(*COVEY, "run", "-j2", "flow.yaml"))
    print("| 4,000 commands | Seconds | CPU seconds | Against those without files |\n| --- | --- | --- | --- |")
    medians = {kind: [median(row[at] for row in rows) for at in range(2)] for kind, rows in figures.items()}
    for kind, (seconds, cpu) in medians.items():
        ratios = f"{seconds / medians['without'][0]:.2f} times the time, {cpu / medians['without'][1]:.2f} the CPU"
        print(f"| {kind} | {seconds:.2f} | {cpu:.2f} | {ratios} |")


def printed(*argv):
    return subprocess.run([*COVEY, *map(str, argv)], capture_output=True, check=True, text=True).stdout


def simulated(_):
    sites = "--site=fast:cores=8,speed=2 --site=slow:cores=8,speed=0.5"
    for common, first, others in [
        ("--cores=4 --delay=30", "", ["--cluster=size=20", "--cluster=number=4", "--cluster=runtime,number=4"]),
        ("--cores=4", "", []),
        (sites, "--select=round-robin", ["--select=heft", "--select=late"]),
    ]:
        base = None
        for flags in (f"{common} {own}".strip() for own in (first, *others)):
            outcome = json.loads(printed("simulate", SAMPLES / "dax/Montage_1000.xml", "--json", *flags.split()))
            base = base or outcome["makespan_s"]
            print(f"| `{flags}` | {outcome['makespan_s']:,.0f} s | {outcome['makespan_s'] / base - 1:+.0%} |")


def replays(_):
    """Every sample that has runtimes is replayed, and no task may start before its parents have ended."""
    for number, (name, known) in enumerate(json.loads((SAMPLES / "expected.json").read_text())["workflows"].items()):
        if known.get("total_work_s"):
            scale, dir = 1 / known["critical_path_with_files_s"], f"--dir={number}"
            printed("run", SAMPLES / name, f"--replay={scale}", "-j16", dir)
            rows = [json.loads(line) for line in printed("tasks", "--json", dir).splitlines()]
            parents = Graph(read_file(str(SAMPLES / name), Template())).parents
            edges = [(rows[parent], row) for row, own in zip(rows, parents, strict=True) for parent in own]
            assert all(parent["end"] <= row["start"] for parent, row in edges), name
            print(f"{name}: {len(rows):,} tasks, {len(edges):,} edges kept", flush=True)


def main():
    parts = {part.__name__: part for part in (planning, running, simulated, replays)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    isolate()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name in options.parts or parts:
            parts[name](options.repeats)


if __name__ == "__main__":
    main()
