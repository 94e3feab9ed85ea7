import os
import pty
import re
from pathlib import Path

import pytest

from covey.cli.display.progress import RateMeter
from covey.model.journal_records import RunCounts

# Tasks end steadily until there is a file `go`, and then at once.
STEADY = ["run", "-j", 1, "--array", "1-300", "--shell", "test -e go || sleep 0.2"]
PROGRESS = rb"\d+ of 300 done(, 1 running)?; [\d.]+/(s|min), [\d:.s]+ left"


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": "1"}])
def test_a_terminal_shows_a_bar_with_rate_and_time_left(covey, env):
    screen, terminal = pty.openpty()
    owner = covey.spawn(*STEADY, stderr=terminal, env={"TERM": "xterm-256color", "COLUMNS": "100"} | env)
    os.close(terminal)
    shown = b""
    while b"done in" not in shown:
        shown += os.read(screen, 4096)
        if re.search(PROGRESS, shown):
            Path("go").touch()
    assert owner.wait() == 0 and Path("go").exists()
    os.close(screen)
    assert b"\r\x1b[2K" in shown
    assert bool(re.search(rb"\x1b\[[\d;]+m", shown)) != bool(env)


def test_a_batch_log_gets_plain_lines(covey):
    owner = covey.spawn(*STEADY)
    for line in owner.stderr:
        assert b"\x1b" not in line and b"\r" not in line
        if re.fullmatch(rb"\[[\d:s]+\] " + PROGRESS + b"\n", line):
            Path("go").touch()
    assert owner.wait() == 0 and Path("go").exists()


def test_the_rate_leaves_out_what_was_done_before_and_suits_slow_tasks():
    meter = RateMeter()
    assert meter.show(RunCounts(waiting=10, done=1000), 0) == ""
    assert meter.show(RunCounts(waiting=8, done=1002), 3600) == "2.0/h, 4:00:00 left"
    assert meter.show(RunCounts(waiting=8, done=1002), 7200) == "1.0/h, 8:00:00 left"
