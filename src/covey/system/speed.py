"""How fast one core of this machine is, in a unit that is good only for comparing machines."""

import time


def measure_speed(seconds: float = 0.01) -> float:
    """Millions of turns of a small loop in a second. Time that goes to other programs counts, as it does for tasks."""
    start, turns, total = time.perf_counter(), 0, 0.0
    while (spent := time.perf_counter() - start) < seconds:
        for number in range(1000):
            total += number * 0.5
        turns += 1000
    return turns / spent / 1e6
