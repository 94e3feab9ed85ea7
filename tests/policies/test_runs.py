"""These tests use policies in real runs."""

import os
import subprocess
import threading
from pathlib import Path

import pytest
from support import covey, lines, run_script, status_of, tasks_of, write_script

from covey import Ensemble
from covey.model.errors import InputError
from covey.policies import Order

TREE = "--pilot", "local:nodes=2,cores=1"
BACKWARDS = "def backwards(task, node):\n    return task.id\n"
RECORD = "--array", "1-4", "--shell", "echo {i} >> order"


def test_policies_from_main_reach_every_level(workdir):
    printed = run_script("""
        import covey, covey.policies

        class ByTag(covey.policies.Routing):
            def route(self, task, children):
                return children[int(task.tags[0][children[0].depth == 0])]

        with covey.Ensemble(dir="run", pilots=["local:nodes=4,cores=1"], depth=2, routing=ByTag(),
                            order=lambda task, node: task.id) as ens:
            for path in "11", "10", "01", "00":
                futures = [ens.options(tags=[path]).submit(lambda: covey.current().node) for _ in "abc"]
                print(*{future.result() for future in futures})
    """)
    assert len(set(printed.split())) == 4
    assert printed.split() == sorted(printed.split(), reverse=True)


def test_a_routing_policy_sees_where_the_inputs_are(workdir):
    printed = run_script("""
        import covey, covey.policies

        class AwayFromInputs(covey.policies.Routing):
            def route(self, task, children):
                return min(children, key=lambda child: child.input_bytes(task))

        def step(last):
            return [*last[:-1], covey.current().node, bytes(100_000)]

        with covey.Ensemble(pilots=["local:nodes=2,cores=1"], routing=AwayFromInputs()) as ens:
            ens.options(nodes=2).command("true").result()
            last = []
            for _ in range(6):
                last = ens.options(keep=False).submit(step, last)
            print(*last.result()[:-1])
    """)
    nodes = printed.split()
    assert len(set(nodes)) == 2 and nodes == nodes[:2] * 3


def test_an_order_from_a_module_beside_the_run(workdir):
    Path("mine.py").write_text(BACKWARDS)
    covey("run", "-j1", "--order", "mine:backwards", *RECORD)
    assert lines("order") == ["4", "3", "2", "1"]


def test_an_order_from_an_entry_point(workdir, monkeypatch):
    about = Path("installed/lab-1.0.dist-info")
    about.mkdir(parents=True)
    (about / "METADATA").write_text("Metadata-Version: 2.1\nName: lab\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text("[covey.order]\nnewest = lab:backwards\n")
    Path("installed/lab.py").write_text(BACKWARDS)
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("installed"), prepend=":")
    covey("run", "-j1", "--order", "newest", *RECORD)
    assert lines("order") == ["4", "3", "2", "1"]
    assert 'did you mean "newest"' in covey("run", "--order", "newst", *RECORD, status=2).stderr


def test_static_routing_from_the_command_line(workdir):
    Path("work.yaml").write_text(
        "tasks:\n"
        + "".join(f"  {tag}:\n    run: echo {{n}}\n    sweep: {{n: 1-6}}\n    tags: [{tag}]\n" for tag in "ab")
    )
    covey("run", "--dir", "run", *TREE, "--routing", "static,a=1,b=1", "work.yaml")
    nodes = [row["node"] for row in tasks_of("run")]
    assert nodes == [nodes[0]] * 6 + [nodes[-1]] * 6 and nodes[0] != nodes[-1]


@pytest.mark.parametrize(
    ("flag", "source", "mended"),
    [
        ("--routing", "def policy(task, children):\n    return {children[0]: 1} if task.id < 4 else 1 / 0\n", []),
        ("--order", "def policy(task, node):\n    return 0 if node.name == 'root' else 1 / 0\n", ["--order", "fifo"]),
    ],
    ids=["routing mended in its file", "order of launchers replaced"],
)
def test_a_policy_that_raises_stops_the_run_which_can_be_resumed(workdir, flag, source, mended):
    Path("mine.py").write_text(source)
    failed = covey("run", "--dir", "run", *TREE, flag, "mine:policy", *RECORD, status=1)
    assert 'mine.py", line 2, in policy' in failed.stderr and "ZeroDivisionError" in failed.stderr
    assert status_of("run")["state"] == "stopped"
    Path("mine.py").write_text("def policy(task, children):\n    return children[-1]\n")
    covey("resume", "--dir", "run", *mended)
    assert set(lines("order")) == {"1", "2", "3", "4"}
    assert status_of("run")["tasks"]["done"] == 4


def test_a_policy_whose_module_has_been_spoiled_is_named_on_resuming(workdir):
    Path("mine.py").write_text(BACKWARDS)
    covey("run", "-j1", "--order", "mine:backwards", "--", "test", "-e", "mended", status=1)
    Path("mine.py").write_text("import not_installed\n")
    assert "No module named 'not_installed'" in covey("resume", status=2).stderr
    Path("mended").touch()
    covey("resume", "--order", "fifo")


def test_a_script_sees_the_traceback_of_its_policy(workdir):
    script = write_script("""
        import covey

        def by_size(task, node):
            return {}["size"]

        with covey.Ensemble(1, order=by_size) as ens:
            ens.submit(abs, 1).result()
    """)
    done = subprocess.run(script, capture_output=True, text=True)
    assert done.returncode == 1
    assert "in by_size" in done.stderr and "KeyError: 'size'" in done.stderr


def test_a_policy_that_cannot_be_pickled_is_refused_before_anything_starts(workdir):
    order = Order()
    order.lock = threading.Lock()
    with pytest.raises(InputError, match="cannot be pickled"):
        Ensemble(1, dir="run", order=order)
    assert not os.path.exists("run")


def test_durations_are_learned_from_an_earlier_run(workdir):
    """The slow command waits until it has taken longer than all the others together, however loaded the machine."""
    slow = "python -c 'import os, time; time.sleep(0.1 + time.time() - os.path.getmtime(\"work\"))'"
    Path("work").write_text(f"true one\ntrue two\ntest -e again || {slow}\n")

    def first(*flags):
        covey("run", "-j1", *flags, "work")
        return min(tasks_of(max(Path(".covey").glob("run-*"))), key=lambda row: row["start"])["id"]

    assert first("--order", "learned") == 1
    Path("again").touch()
    assert first("--order", "learned") == 3
    assert first("--order", "longest,history=.covey/run-1") == 3
    assert "history" in covey("run", "--order", "longest,history=nowhere", "work", status=2).stderr
