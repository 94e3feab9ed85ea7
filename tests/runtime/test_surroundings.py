"""A run does the right thing when its clock is set, its job is suspended, or its directory is copied or has no room."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import COVEY, covey, lines, run_script, signal_all, status_of, tasks_of, wait_for

# Every Python that finds this on its path sees the clock off by the seconds in the file `step`.
STEPPED_CLOCK = """
import time
real = time.time
def stepped():
    try:
        with open({path!r}) as file:
            return real() + float(file.read() or 0)
    except FileNotFoundError:
        return real()
time.time = stepped
"""


@pytest.mark.parametrize("step", [7200, -7200])
def test_dates_mean_the_clock_as_it_is_after_a_step(workdir, monkeypatch, step):
    Path("sitecustomize.py").write_text(STEPPED_CLOCK.format(path=str(workdir / "step")))
    monkeypatch.setenv("PYTHONPATH", str(workdir), prepend=":")
    run_script(f"""
        import covey, os, pathlib, time
        with covey.Ensemble(2, dir="run", depth=1) as ens:
            across = ens.options(timeout=3600).command("touch began; until test -e go; do sleep 0.05; done")
            while not across.running():
                time.sleep(0.01)
            pathlib.Path("step").write_text("{step}")
            assert ens.options(deadline=time.time() + 1800).submit(abs, -1).result() == 1
            begin = time.time() + 0.5
            assert ens.options(begin=begin).submit(lambda: time.time()).result(timeout=100) >= begin - 0.01
            pathlib.Path("go").touch()
            across.result()
    """)
    assert "Timeline by node" in covey("report", "--dir", "run", "-o", "-").stdout
    assert "succeeded" in covey("why", "--dir", "run", 1).stdout


def test_time_for_which_a_job_is_suspended_counts_against_no_limit(workdir):
    line = "until test -e go; do echo x | tee -a ticks; sleep 0.1; done"
    run = subprocess.Popen([*COVEY, "run", "--dir", "run", "--stall", "4", "--shell", line])
    wait_for(lambda: len(lines("ticks")) > 3)
    signal_all(signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        run.wait(4.5)
    signal_all(signal.SIGCONT)
    Path("go").touch()
    assert run.wait() == 0 and tasks_of("run")[0]["attempts"] == 1


def test_a_copy_of_a_live_run_can_be_read_and_cannot_steer_the_original(workdir):
    covey("start", "--dir", "live", "-j", 1)
    covey("submit", "--dir", "live", "--shell", "touch began; test -e go || sleep 600")
    wait_for(Path("began").exists)
    shutil.copytree("live", "copy")
    os.symlink("live", "link")
    assert [status_of(dir)["state"] for dir in ("copy", "link")] == ["stopped", "running"]
    assert "is a copy of" in covey("stop", "--dir", "copy").stderr
    for words in (["submit", "--shell", "true"], ["resume"], ["resume", 1], ["update", 1, "--hold"]):
        assert "is a copy of" in covey(*words, "--dir", "copy", status=2).stderr
    wait_for(lambda: [row["state"] for row in tasks_of("live")] == ["running"])
    covey("stop", "--dir", "live")
    Path("go").touch()
    covey("resume", "--dir", "copy")
    covey("wait", "--dir", "copy")
    covey("stop", "--dir", "copy")
    assert [tasks_of(dir)[0]["state"] for dir in ("live", "copy")] == ["waiting", "done"]


def test_a_client_with_the_wrong_key_is_told_so(workdir):
    covey("start", "--dir", "run", "-j", 1)
    key = Path("run/key").read_bytes()
    Path("run/key").write_bytes(bytes(32))
    for words in (["stop"], ["submit", "--shell", "true"], ["wait"]):
        assert "does not accept the file `key`" in covey(*words, "--dir", "run", status=2).stderr
    Path("run/key").write_bytes(key)
    covey("stop", "--dir", "run")


@pytest.mark.parametrize("free_pages", [0, 1, 2, 3])
def test_a_run_that_found_no_room_can_be_started_again_in_the_same_directory(workdir, free_pages):
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("this needs a mount namespace")
    script = f"""
        mkdir small; mount -t tmpfs -o size=256k tmpfs small
        head -c $(((64 - {free_pages}) * 4096)) /dev/zero > small/fill
        "$@" 2> first; echo $?; rm small/fill; "$@"; echo $?
    """
    command = [*COVEY, "run", "--dir", "small/run", "--", "true"]
    done = subprocess.run(["unshare", "-rm", "sh", "-c", script, "-", *command], capture_output=True, text=True)
    assert done.stdout == "2\n0\n" and "No space left" in Path("first").read_text(), done.stderr
