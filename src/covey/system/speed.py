"""Measures how fast one core of this machine is, in a unit that is good only for comparing machines."""

import time

_TURNS_BETWEEN_LOOKS = 1000


def measure_speed(seconds: float = 0.01) -> float:
    """Return how many millions of turns a small loop makes in a second.

    Time that goes to other programs counts against it, as it does for tasks.
    """
    turns = 0
    total = 0.0
    start = time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds:
        for number in range(_TURNS_BETWEEN_LOOKS):
            total += number * 0.5
        turns += _TURNS_BETWEEN_LOOKS
    return turns / spent / 1e6
