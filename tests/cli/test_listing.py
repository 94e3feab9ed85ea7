"""`covey tasks` with filters, and `covey logs -f`."""

import csv
import io
import sys
from pathlib import Path

HOLD = "until test -e go; do sleep 0.05; done"


def test_filters_and_exports(covey):
    Path("flow.yaml").write_text("""
        tasks:
          sim: {run: "exit {code}", sweep: {code: [0, 00, 3, 000]}, tags: [big]}
          slow: {run: sleep 600, timeout: 0.1}
          sum: {run: "true", after: [sim], name: "=1+1,\\"é\\"\\nx"}
    """)
    covey("run", "--pilot", "local:nodes=2,cores=1", "flow.yaml", status=1)
    rows = covey.tasks()

    def ids(*filters):
        return [row["id"] for row in covey.tasks(*filters)]

    assert ids("--state", "failed") == [3, 5, 6] and ids("--state", "waiting,running") == []
    assert ids("--cause", "timeout", "--cause", "dependency") == [5, 6]
    assert ids("--name", "sim") == ids("--tags", "big") == [1, 2, 3, 4]
    assert ids("--name", "sim[code=?]", "--state", "done") == [1] and ids("--name", "s*", "4-6") == [4, 5]
    assert ids("--node", rows[0]["node"]) == [row["id"] for row in rows if row["node"] == rows[0]["node"]]
    assert ids("--node", "n?") == [1, 2, 3, 4, 5] and ids("--node", "n3") == []
    assert 'did you mean "failed"?' in covey("tasks", "--state", "faild", status=2).stderr

    table = list(csv.DictReader(io.StringIO(covey("tasks", "--csv").stdout)))
    assert rows[5]["name"] == '=1+1,"é"\nx'
    rows[5]["name"] = "'" + rows[5]["name"]  # or a spreadsheet would work it out
    assert table == [{key: "" if value is None else str(value) for key, value in row.items()} for row in rows]
    assert len(covey("tasks").stdout.splitlines()) == 7


def test_an_attempt_has_its_cpu_time_and_peak_memory(covey):
    program = "import time\nheld = b'x' * 100_000_000\nwhile time.process_time() < 0.3: pass"
    covey("run", "--", sys.executable, "-c", program)
    (row,) = covey.tasks()
    assert 0.29 < row["cpu"] <= row["end"] - row["start"] + 0.05 and 1e8 < row["memory"] < 2e8


def test_following_prints_output_as_it_comes_and_ends_with_the_tasks(covey):
    covey("start", "-j", 2)
    covey("submit", "--array", "1-2", "--shell", f"echo early {{i}}; printf 'half '; {HOLD}; echo {{i}}; printf oh >&2")
    one, both = covey.spawn("logs", "-f", 1), covey.spawn("logs", "-f", "--label")
    assert one.stdout.read(13) == b"early 1\nhalf "
    assert {both.stdout.readline(), both.stdout.readline()} == {b"1: early 1\n", b"2: early 2\n"}
    Path("go").touch()
    assert (one.stdout.read(), one.stderr.read(), one.wait()) == (b"1\n", b"oh", 0)
    assert {both.stdout.readline(), both.stdout.readline()} == {b"1: half 1\n", b"2: half 2\n"}
    covey("submit", "--", "echo", "later")
    assert both.stdout.readline() == b"3: later\n" and both.poll() is None
    covey("stop")
    assert sorted(covey.finish(both, 0).stderr.splitlines()) == ["1: oh", "2: oh"]
    assert covey("logs", "-f", 3).stdout == "later\n" and "4" in covey("logs", "-f", 4, status=2).stderr
