"""The actors and the tasks of actor_trials.py. They import next to nothing, so no worker pays to load them."""

import time


class Counter:
    def __init__(self):
        self.count = 0

    def next(self):
        self.count += 1
        return self.count

    def advance(self, array):
        return array + 1


def call_for(counter, seconds):
    """Make calls one after the other for so long, or with no handle just wait. Return how many were made."""
    count = 0
    end = time.monotonic() + seconds
    while counter and time.monotonic() < end:
        counter.next().result()
        count += 1
    time.sleep(max(0, end - time.monotonic()))
    return count
