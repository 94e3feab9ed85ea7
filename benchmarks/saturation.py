"""Measure the throughput of covey, Dask and Parsl with many workers, on uneven sleeps. See docs/performance.md."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial

import isolation

SPREAD = 0.5
LENGTHS = 0.01, 0.1, 1.0
TASKS_PER_WORKER = 10
LEAST_SECONDS = 5  # A trial that is shorter is repeated with more tasks.
LAUNCHERS = 16
DASK_PROCESSES = 2  # Its workers are threads, which is the most that it can hold.
MOST_FOR_SHORT_TASKS = 1024  # More workers than this get only the longest tasks, since the others saturate any tool.
WORKERS = {  # covey's rows are named for the call, the executor and the depth.
    "covey-map-process-1": (256, 1024),
    "covey-map-process-2": (256, 1024),
    "covey-submit-process-1": (1024,),
    "covey-submit-process-2": (1024,),
    "covey-submit-thread-1": (1024, 8192),
    "covey-submit-thread-2": (1024, 8192),
    "dask": (256, 1024, 4096),
    "parsl": (64, 128, 256),  # Each is an interpreter of its own, of about 70 MB.
}


@contextmanager
def _covey(workers, interface, executor, depth):
    import covey

    pilot = f"local:nodes={LAUNCHERS},cores={workers // LAUNCHERS}"
    with covey.Ensemble(dir="run", pilots=[pilot], depth=int(depth)) as ensemble:
        tasks = ensemble.options(executor=executor)
        if interface == "map":
            yield lambda function, items: list(tasks.map(function, items))
        else:
            yield lambda function, items: [each.result() for each in [tasks.submit(function, n) for n in items]]


@contextmanager
def _dask(workers):
    from distributed import Client

    sizes = {"n_workers": DASK_PROCESSES, "threads_per_worker": workers // DASK_PROCESSES}
    with Client(**sizes, host="127.0.0.1", dashboard_address=None) as client:
        yield lambda function, items: client.gather(client.map(function, items, pure=False))


@contextmanager
def _parsl(workers):
    import parsl

    executor = parsl.HighThroughputExecutor(
        address="127.0.0.1",
        max_workers_per_node=workers,
        cores_per_worker=os.cpu_count() / workers,
        prefetch_capacity=workers,
        heartbeat_threshold=900,
    )
    with parsl.load(parsl.Config([executor], usage_tracking=0, initialize_logging=False)):
        yield lambda function, items: [each.result() for each in list(map(parsl.python_app(function), items))]


def measure(tool, workers):
    """Print the tasks per second at each length, once all workers have shown themselves."""
    import work

    from covey.sim.workloads import draw_lengths

    name, *settings = tool.split("-")
    with {"covey": _covey, "dask": _dask, "parsl": _parsl}[name](workers, *settings) as run:
        seen = set()
        while len(seen) < workers:
            seen.update(run(work.name_worker_after, [1.0] * 2 * workers))
        for mean in LENGTHS if workers <= MOST_FOR_SHORT_TASKS else LENGTHS[-1:]:
            count = TASKS_PER_WORKER * workers
            while True:
                lengths = list(draw_lengths(count, mean, spread=SPREAD)[1:])
                began = time.monotonic()
                assert run(work.sleep, lengths) == lengths
                seconds = time.monotonic() - began
                if seconds >= LEAST_SECONDS:
                    break
                count = round(count * 1.4 * LEAST_SECONDS / seconds)
            print(count / seconds, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tools", nargs="*", default=list(WORKERS), help=", ".join(WORKERS))
    parser.add_argument("--workers", type=int, nargs="+", help="in place of each tool's own numbers")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        return measure(*args.tools, *args.workers) if isolation.is_isolated() else "this needs a network of its own"
    isolation.isolate()
    env = os.environ | {"PYTHONPATH": os.path.dirname(os.path.abspath(__file__))}
    print(f"| Tool | Workers | {' | '.join(f'{mean:g} s' for mean in LENGTHS)} |\n|{' --- |' * (2 + len(LENGTHS))}")
    for tool in args.tools:
        for workers in args.workers or WORKERS[tool]:
            with tempfile.TemporaryDirectory() as folder:
                run = partial(subprocess.run, cwd=folder, env=env, stdout=subprocess.PIPE, check=True)
                argv = [sys.executable, os.path.abspath(__file__), tool, "--here", "--workers", str(workers)]
                cells = [f"{float(rate):,.0f}" for rate in run(argv).stdout.split()]
            print(f"| {tool} | {workers:,} |{' |' * (len(LENGTHS) - len(cells))} {' | '.join(cells)} |", flush=True)
    return None


if __name__ == "__main__":
    sys.exit(main())
