import os
import signal
import subprocess
import sys
from pathlib import Path

from support import covey, lines, status_of

from covey.store.run_directory import RunDir

EXCHANGE = [sys.executable, Path(__file__).parents[2] / "examples/groups/exchange.py", "--rounds=40", "--steps=300"]


def history(text):
    return text[text.index("molecule and energy") :].splitlines()[1:]


def test_replica_exchange_on_volunteers_that_die_and_are_cut_off_has_the_same_history(cluster, monkeypatch):
    calm = history(cluster.run(*EXCHANGE))
    assert len({tuple(row.split()[::2]) for row in calm}) > 2, "no molecules were exchanged"

    monkeypatch.setenv("COVEY_LOST_AFTER", "10")
    covey("start", "--dir", "run", "-j", "1")
    Path("ticket").write_text(covey("ticket", "--dir", "run").stdout)
    for node in cluster.nodes:
        line = "TMPDIR=/run/scratch setsid covey join -j 2 --dir /run/scratch/cache --timeout 60 $0 >/dev/null 2>&1 &"
        cluster.on(node, "sh", "-c", line, os.path.abspath("ticket"))
    cluster.until(lambda: sum(node["name"].startswith("v-") for node in status_of("run")["nodes"]) == 4)

    def strike(fault, round, spared=None):
        """Hit a node whose process has loaded OpenMM. The root stands still meanwhile, or the work could end first."""
        cluster.until(lambda: any(int(line.split()[1]) >= round for line in lines("printed") if "round" in line))
        os.kill(root := RunDir("run").live_root()[1].process.pid, signal.SIGSTOP)
        try:
            look = "grep -ls libOpenMM /proc/[0-9]*/maps; true"
            node = next(node for node in cluster.nodes if node != spared and cluster.on(node, "sh", "-c", look))
            fault(node)
        finally:
            os.kill(root, signal.SIGCONT)
        return node

    with open("printed", "w") as file:
        program = subprocess.Popen([*EXCHANGE, "--volunteers", "run"], stdout=file)
    dead = strike(cluster.kill, 2)
    cut = strike(cluster.cut, 15, dead)
    assert program.wait() == 0 and history(Path("printed").read_text()) == calm

    states = {node["host"]: node["state"] for node in status_of("run")["nodes"]}
    assert states[dead] != "up" and states[cut] != "up"
    # Until it is given up, late heartbeats of a line that it has dropped could make it look up again.
    cluster.until(
        lambda: not any(n["host"] == cut and n["state"] in ("up", "quiet") for n in status_of("run")["nodes"])
    )
    cluster.heal(cut)
    cluster.until(lambda: any(n["host"] == cut and n["state"] == "up" for n in status_of("run")["nodes"]))
    covey("stop", "--dir", "run")
    cluster.await_nothing_left()
