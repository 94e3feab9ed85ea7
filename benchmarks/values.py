"""Measure where large values go: `values.py TRIAL ...`. Each trial prints a line, and fails if it misses its target.

`stream` runs on one machine. The others need the test bed:
python tests/cluster/testbed once python benchmarks/values.py spread chains kill
"""

import argparse
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from pathlib import Path

import numpy
import psutil

import covey

_TESTBED = [sys.executable, Path(__file__).parents[1] / "tests/cluster/testbed"]
_NODES = ("n1", "n2", "n3", "n4")
_MB = 10**6


def _traffic():
    """Return how many bytes each host of the test bed has received, and how many it has sent."""
    counts = {}
    for host in ("head", *_NODES):
        table = subprocess.check_output([*_TESTBED, "on", host, "cat", "/proc/net/dev"], text=True, cwd="/")
        fields = table.partition("eth0:")[2].split()
        counts[host] = numpy.array([int(fields[0]), int(fields[8])])
    return counts


def _traffic_since(before):
    return {host: count - before[host] for host, count in _traffic().items()}


def _on_four_nodes(args, name):
    """Start a run with one core on each node, at a site that has the node's name, and wait for them all."""
    forms = {"ssh": "ssh:hosts={0}:1,site={0},min=1", "slurm": "slurm:cores=1,site={0},min=1,extra=-w{0}"}
    ens = covey.Ensemble(dir=name, pilots=[forms[args.pilots].format(node) for node in _NODES])
    for future in [ens.options(site=node).submit(numpy.zeros, 1) for node in _NODES]:
        future.result()
    return ens


def spread(args):
    """One node makes a value, and a task on each node reads it."""
    size = (args.megabytes or 500) * _MB
    holds = True
    for keep in (True, False):
        with _on_four_nodes(args, f"spread-{keep}") as ens:
            before, began = _traffic(), time.monotonic()
            value = ens.put(ens.options(site="n1", keep=keep).submit(numpy.ones, size // 8))
            sums = [ens.options(site=node).submit(numpy.sum, value) for node in _NODES]
            assert [future.result() for future in sums] == [size // 8] * 4
            seconds, moved = time.monotonic() - began, _traffic_since(before)
        from_maker, at_root = moved["n1"][1] / size, moved["head"].sum() / size
        among_nodes = sum(moved[node][0] for node in _NODES) / size
        print(
            f"spread, keep={keep}: {size // _MB} MB reach 4 nodes in {seconds:.1f} s. They receive {among_nodes:.2f} "
            f"times its size, its maker sends {from_maker:.2f}, and the root's host carries {at_root:.3f}"
        )
        holds &= from_maker < 2.1 and at_root < 0.05 and among_nodes > 2.9
    return holds


def _advance(array, seconds=0.0):
    time.sleep(seconds)
    return array + 1


def _chains(view, count, steps, size, seconds=0.0):
    """Submit chains of steps, and return the futures of each step's arrays."""
    levels = [[view.submit(numpy.full, size // 8, 1000.0 * chain) for chain in range(count)]]
    for _ in range(steps):
        levels.append([view.submit(_advance, last, seconds) for last in levels[-1]])
    return levels


def _check_ends(ens, ends, steps):
    extremes = [ens.submit(lambda array: (array.min(), array.max()), end) for end in ends]
    assert [future.result() for future in extremes] == [(1000 * chain + steps,) * 2 for chain in range(len(ends))]


def chains(args):
    """Chains of 20 steps run on four nodes: as many chains as nodes, and then a number that does not divide evenly."""
    size, steps = (args.megabytes or 20) * _MB, 20
    holds = True
    with _on_four_nodes(args, "chains") as ens:
        for count, keep in ((4, True), (4, False), (6, False)):
            before = _traffic()
            _check_ends(ens, _chains(ens.options(keep=keep), count, steps, size)[-1], steps)
            share = sum(received for received, _ in _traffic_since(before).values()) / (count * (steps + 1) * size)
            print(f"chains, keep={keep}: {count} chains of {size // _MB} MB move {share:.1%} of their bytes")
            holds &= share < 0.1
    return holds


def kill(args):
    """A node is powered off in the middle of chains whose values are held only on their nodes."""
    size, steps = (args.megabytes or 20) * _MB, 12
    os.environ["COVEY_LOST_AFTER"] = "10"
    with _on_four_nodes(args, "kill") as ens:
        levels = _chains(ens.options(keep=False), 4, steps, size, 0.3)
        host = ens.options(priority=1).submit(lambda _: socket.gethostname(), levels[steps // 2][0])
        ends = levels[-1]
        del levels
        subprocess.run([*_TESTBED, "kill", victim := host.result()], check=True)
        _check_ends(ens, ends, steps)
    subprocess.run([*_TESTBED, "up"], check=True, stdout=subprocess.DEVNULL)
    print(f"kill: {victim} has been powered off after step {steps // 2} of {steps}, and all 4 chains end right")
    return True


class _Watcher(threading.Thread):
    """Samples what a run takes: its processes' own memory with all shared memory, and the disk."""

    def __init__(self, folders):
        super().__init__(daemon=True)
        self.memory = self.disk = 0
        self.is_over = threading.Event()
        self._folders = folders
        self._shared_before = psutil.disk_usage("/dev/shm").used
        self.start()

    def run(self):
        while not self.is_over.wait(0.2):
            try:
                processes = psutil.process_iter(["environ"])
                each = (process.memory_info() for process in processes if _is_of_this_run(process))
                own = sum(info.rss - info.shared for info in each)
                self.memory = max(self.memory, own + psutil.disk_usage("/dev/shm").used - self._shared_before)
                files = (path for folder in self._folders for path in Path(folder).rglob("*"))
                self.disk = max(self.disk, sum(path.lstat().st_size for path in files))
            except (psutil.NoSuchProcess, FileNotFoundError):
                continue


def _is_of_this_run(process):
    return process.pid == os.getpid() or (process.info["environ"] or {}).get("TMPDIR") == os.environ["TMPDIR"]


def _stream(name, count):
    """Make results of 10 MB, sum each in another task, and return the seconds, the memory and the disk that it took."""
    os.environ["TMPDIR"] = tempfile.mkdtemp(dir=os.getcwd())
    watcher = _Watcher([name, os.environ["TMPDIR"]])
    with covey.Ensemble(2, dir=name) as ens:
        view, sums = ens.options(keep=False), deque()
        assert list(ens.map(numpy.size, range(100))) == [1] * 100
        began = time.perf_counter()
        for number in range(count):
            sums.append((number, ens.submit(numpy.sum, view.submit(numpy.full, 10 * _MB // 8, float(number)))))
            while len(sums) > (8 if number < count - 1 else 0):
                made_of, future = sums.popleft()
                assert future.result() == made_of * 10 * _MB // 8
        seconds = time.perf_counter() - began
    watcher.is_over.set()
    assert watcher.memory, "no sample has been taken"
    return seconds, watcher.memory, watcher.disk


def stream(args):
    """Results with `keep=False` are consumed as they come: first a tenth of them, and then all."""
    count = (args.megabytes or 20_000) // 10
    short, _, _ = _stream("short", count // 10)
    long, memory, disk = _stream("long", count)
    print(
        f"stream: {count / 100:g} GB in {long:.1f} s, with {memory / _MB:.0f} MB of memory and {disk / _MB:.1f} MB of "
        f"disk. A byte costs {long / short / 10:.2f} times what it does in a tenth of that"
    )
    return memory < 1000 * _MB and disk < 100 * _MB and long / short / 10 <= 1.3


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trials", nargs="+", choices=["spread", "chains", "kill", "stream"])
    parser.add_argument("--megabytes", type=int, help="the size of each value, or of the whole stream")
    parser.add_argument("--pilots", choices=["slurm", "ssh"], default="slurm")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        os.chdir(home)
        outcomes = [globals()[trial](arguments) for trial in arguments.trials]
    sys.exit(not all(outcomes))
