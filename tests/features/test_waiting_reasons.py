"""`covey why` and covey's own `squeue` must say of a waiting task what the root holds to be true of it.

One run has earlier jobs in every state, and a job for each case that depends on them. Each of those also needs a
licence that is taken, so that one whose conditions are met stays in the queue, where both commands can be asked about
it. The licence is then given back, and the jobs that start show what the root thought.
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from support import COVEY, covey, signal_all, tasks_of, wait_for

READY = "ready"
DEPENDENCY = "dependency"
NEVER = "never"
HELD = "held"
BEGIN = "begin"

CASES = {
    "--dependency=after:{pending}": DEPENDENCY,
    "--dependency=after:{running}": READY,
    "--dependency=after:{failed}": READY,
    "--dependency=after:{cancelled}": READY,
    "--dependency=after:{pending}+1s": DEPENDENCY,
    "--dependency=after:{running}+1s": READY,
    "--dependency=after:{succeeded}+1s": READY,
    "--dependency=after:{cancelled}+1s": READY,
    "--dependency=after:{running}+60": DEPENDENCY,
    "--dependency=after:{succeeded}+60": DEPENDENCY,
    "--dependency=after:{cancelled}+60": DEPENDENCY,
    "--dependency=afterany:{running}": DEPENDENCY,
    "--dependency=afterany:{failed}": READY,
    "--dependency=afterany:{cancelled}": READY,
    "--dependency=afterany:{array}": DEPENDENCY,
    "--dependency=afterok:{running}": DEPENDENCY,
    "--dependency=afterok:{succeeded}": READY,
    "--dependency=afterok:{failed}": NEVER,
    "--dependency=afterok:{cancelled}": NEVER,
    "--dependency=afterok:{array}": NEVER,
    "--dependency=afterok:{running},afterok:{failed}": NEVER,
    "--dependency=afternotok:{running}": DEPENDENCY,
    "--dependency=afternotok:{succeeded}": NEVER,
    "--dependency=afternotok:{failed}": READY,
    "--dependency=afternotok:{cancelled}": READY,
    "--dependency=aftercorr:{array} --array=0": READY,
    "--dependency=aftercorr:{array} --array=1": NEVER,
    "--dependency=aftercorr:{array} --array=2": DEPENDENCY,
    "--dependency=singleton --job-name=pending": DEPENDENCY,
    "--dependency=singleton --job-name=running": DEPENDENCY,
    "--dependency=singleton --job-name=failed": READY,
    "--dependency=afterok:{failed}?afterok:{running}": DEPENDENCY,
    "--dependency=afterok:{running}?afterok:{succeeded}": READY,
    "--dependency=afterok:{failed}?afternotok:{succeeded}": NEVER,
    "--dependency=afterok:{failed}?after:{running}+1s": READY,
    "--begin=now+1hour": BEGIN,
    "--begin=now+1": READY,
    "--begin=now+1hour --dependency=afterok:{running}": DEPENDENCY,
    "--hold": HELD,
    "--hold --dependency=afterok:{succeeded}": HELD,
}
"""Each job's options, and what it waits for. In the array, element 0 has succeeded, 1 has failed, and 2 is running."""

_WHY_SAYS = {
    r"waits for the resource": READY,
    r"cannot be met": NEVER,
    r"is held": HELD,
    r"may not start before": BEGIN,
    r"waits for (task \d|\d+ tasks|after|singleton)": DEPENDENCY,
}
_SQUEUE_SAYS = {
    "Resources": READY,
    "Licenses": READY,
    "DependencyNeverSatisfied": NEVER,
    "JobHeldUser": HELD,
    "BeginTime": BEGIN,
    "Dependency": DEPENDENCY,
}


def until(file):
    return f"until test -e {file}; do sleep 0.05; done"


class Shims:
    """Calls covey's Slurm commands as the `--shell` command of a live `covey sbatch` would."""

    SHELL_LINE = shlex.join([sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"])
    SHELL_LINE += f" > env.part; mv env.part env.json; {until('finished')}"

    def __init__(self):
        wait_for(Path("env.json").exists)
        self._env = json.loads(Path("env.json").read_text())

    def call(self, name, *arguments):
        program = shutil.which(name, path=self._env["PATH"])
        assert program and program != shutil.which(name), "this would be the real Slurm's"
        done = subprocess.run([program, *map(str, arguments)], env=self._env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def sbatch(self, line, *options):
        return int(self.call("sbatch", "--parsable", "--output=/dev/null", *options, "--wrap", line))


class Observation(NamedTuple):
    """What became of one case's job."""

    why: str
    squeue_reason: str
    has_started: bool  # This is once the licence is free.


def await_states(states):
    wait_for(lambda: states.items() <= {task["id"]: task["state"] for task in tasks_of("run")}.items())


def observe(shims):
    """Play the scenario, and return an `Observation` for each case."""
    licence_holder = shims.sbatch(until("licence-free"), "--licenses=licence")
    await_states({licence_holder: "running"})
    scripts = {"pending": "true", "running": "sleep 600", "succeeded": "true", "failed": "false", "cancelled": "true"}
    ids = {name: shims.sbatch(line, "--hold", f"--job-name={name}") for name, line in scripts.items()}
    by_element = "case $SLURM_ARRAY_TASK_ID in 1) false;; 2) sleep 600;; esac"
    ids["array"] = array = shims.sbatch(by_element, "--hold", "--array=0-2")
    jobs = {case: shims.sbatch("true", "--licenses=licence", *case.format(**ids).split()) for case in CASES}

    shims.call("scancel", ids["cancelled"])
    for name in ("running", "succeeded", "failed", "array"):
        shims.call("scontrol", "release", ids[name])
    await_states({ids["running"]: "running", ids["succeeded"]: "done", ids["failed"]: "failed"})
    await_states({array: "done", array + 1: "failed", array + 2: "running"})
    # Once this has run, every delay of one second is over on the root's own clock.
    await_states({shims.sbatch("true", "--begin=now+2"): "done"})

    listing = shims.call("squeue", "--noheader", "--array", "--format=%F %r")
    reasons = dict(line.split() for line in listing.splitlines())
    stories = {case: covey("why", "--dir", "run", job).stdout for case, job in jobs.items()}

    Path("licence-free").touch()
    # The licence goes to one job after another, in the order of submission.
    await_states({shims.sbatch("true", "--licenses=licence"): "done"})
    started = {task["id"] for task in tasks_of("run") if task["attempts"]}
    return {case: Observation(stories[case], reasons[str(job)], job in started) for case, job in jobs.items()}


@pytest.fixture(scope="module")
def observations(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("reasons"))
        patch.setenv("TEST_MARK", os.urandom(8).hex())
        flags = ["--dir", "run", "-j", "8", "--total-resources", "licence=1", "--shell", Shims.SHELL_LINE]
        with subprocess.Popen([*COVEY, "sbatch", *flags]):
            try:
                return observe(Shims())
            finally:
                signal_all(signal.SIGKILL)


@pytest.mark.parametrize("case", CASES)
def test_the_root_starts_only_the_jobs_that_are_ready(observations, case):
    assert observations[case].has_started == (CASES[case] == READY)


@pytest.mark.parametrize("case", CASES)
def test_why_agrees_with_the_root(observations, case):
    story = observations[case].why
    explanation = next(line for line in story.splitlines() if line.startswith("It "))
    said = next((reason for pattern, reason in _WHY_SAYS.items() if re.search(pattern, explanation)), None)
    assert said == CASES[case], story


@pytest.mark.parametrize("case", CASES)
def test_squeue_agrees_with_the_root(observations, case):
    assert _SQUEUE_SAYS[observations[case].squeue_reason] == CASES[case]


def test_why_says_that_a_task_whose_delay_is_over_waits_for_a_core(workdir):
    def on_run(command, *arguments):
        return covey(command, "--dir", "run", *arguments).stdout

    on_run("start", "-j", 2)
    on_run("submit", "--", "sleep", 600)
    on_run("submit", "--cores", 2, "--after", "after:1+1s", "--", "true")
    # This fits beside the first task and outranks the second, so its end shows that the root's delay is over.
    on_run("submit", "--priority", 1, "--after", "after:1+2s", "--", "true")
    on_run("wait", 3)
    story = on_run("why", 2)
    on_run("stop")
    assert "It waits for cores" in story
