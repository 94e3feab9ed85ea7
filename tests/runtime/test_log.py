"""covey's own processes log what an operator needs, each line with its time, level and node."""

import re
import subprocess
import sys

from covey.system import log

RECORD = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} "


def logged_by(code):
    """Return the lines that a process named n1 logs as it runs this code."""
    program = f"from covey.system import log; log.begin('n1')\n{code}"
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr.splitlines()


def untimed(lines):
    return [re.sub(f"^{RECORD}", "TIME ", line) for line in lines]


def test_a_record_has_its_time_level_and_node():
    lines = logged_by("log.info('100% up'); log.warning('two\\nlines'); log.error('gone')")
    assert untimed(lines) == ["TIME INFO n1: 100% up", "TIME WARNING n1: two", "    lines", "TIME ERROR n1: gone"]


def test_logging_is_not_imported_before_the_first_record():
    assert untimed(logged_by("import sys; log.info(str('logging' in sys.modules))")) == ["TIME INFO n1: False"]


def test_an_exception_that_nothing_catches_is_logged_with_its_traceback():
    lines = untimed(logged_by("1 / 0"))
    assert lines[:2] == ["TIME ERROR n1: the process has crashed", "Traceback (most recent call last):"]
    assert lines[-1] == "ZeroDivisionError: division by zero"
    lines = untimed(logged_by("import threading; threading.Thread(target=lambda: {}[7]).start()"))
    assert (lines[0], lines[-1]) == ("TIME ERROR n1: a thread has crashed", "KeyError: 7")


def test_a_policy_that_sets_up_logging_does_not_double_the_records():
    assert untimed(logged_by("import logging; logging.basicConfig(); log.warning('once')")) == ["TIME WARNING n1: once"]


def test_a_log_that_cannot_be_written_stops_nothing():
    program = "from covey.system import log; log.error('lost'); print('alive')"
    with open("/dev/full", "w") as full:
        assert (
            subprocess.run([sys.executable, "-uc", program], stdout=subprocess.PIPE, stderr=full).stdout == b"alive\n"
        )


def test_users_are_shown_faults_without_their_prefix():
    lines = ["srun: error: c1: Killed", *logged_by("log.info('started'); log.error('c1 cannot reach root')")]
    assert log.for_users(lines) == ["srun: error: c1: Killed", "covey: c1 cannot reach root"]
