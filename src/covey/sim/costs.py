"""How long covey's own work takes. `benchmarks/calibrate.py` fits these figures to real runs."""

from msgspec import Struct

COOLING = 0.01
"""Seconds of sleep after which a process finds nothing of its own in the CPU's caches."""


class Costs(Struct, frozen=True):
    """Seconds of CPU time, on the machine that docs/scaling.md names."""

    cold: float = 316e-6  # each turn of any process after such a sleep, and in proportion after a shorter one
    # In the root and in managers.
    turn: float = 107e-6
    child: float = 4.2e-6  # each child, in a turn that brings news
    block: float = 5.9e-6  # each block that is submitted or assigned to it, or that it hands on
    report: float = 29e-6  # each message from a child
    # In launchers.
    launcher_turn: float = 102e-6
    start: float = 54e-6  # each batch
    ran: float = 28e-6  # each report of an executor
    # On links.
    packet: float = 28e-6  # at each end
    wire: float = 137e-6  # in ZeroMQ's own threads, both ends together
    # On a task's own core.
    command: float = 1.99e-3  # from the order until the program runs, and from its exit until the report
    call: float = 360e-6  # each batch of functions
    function: float = 2e-6  # each function in a batch
    # At start-up.
    spawn: float = 1e-3  # in the parent
    load: float = 130e-3  # in the new process
    listed: float = 2e-6  # each node in a list of nodes

    network: float = 100e-6
    """Not CPU time, and not fitted: how long a packet is between two hosts."""
