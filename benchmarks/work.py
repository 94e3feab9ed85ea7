"""The functions that every contestant runs. They import next to nothing, so no worker pays to load them."""

import _thread
import os
import time


def noop():
    pass


def noop_of(item):
    pass


def increment(number):
    return number + 1


def burn(seconds):
    """Counts CPU time, so that whatever else takes a core from the worker shows as overhead."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def nap():
    time.sleep(0.02)
    return os.getpid()


def sleep(seconds):
    time.sleep(seconds)
    return seconds


def name_worker_after(seconds):
    time.sleep(seconds)
    return os.getpid(), _thread.get_ident()


def hold(gate):
    """Keep a worker until the file `gate` exists."""
    os.mkdir(f"{gate}.{os.getpid()}")
    while not os.path.exists(gate):
        time.sleep(0.02)


def count_ranks():
    import covey

    return covey.current().comm.allreduce(1)
