"""This module lists how long covey's own work takes. `benchmarks/calibrate.py` fits these figures to real runs."""

from msgspec import Struct

CACHE_COOLING_SECONDS = 0.01
"""After sleeping this long, a process finds nothing of its own in the CPU's caches."""

NODE_START_OPERATIONS = 1400
"""As it starts, a node looks up and reads about 700 paths. `benchmarks/node_start.py` counts them."""


class Costs(Struct, frozen=True):
    """Holds the seconds of CPU time that each step takes. The defaults are for a machine in docs/performance.md."""

    # Any process pays this for a turn that follows such a sleep, and a part of it after a shorter one.
    cold_turn: float = 156e-6

    # The root and the managers pay these.
    manager_turn: float = 132e-6
    child: float = 4.12e-6  # It is paid for each child, in each turn.
    block: float = 17.1e-6  # It is paid for each block that a process is given or hands on. Launchers pay it too.
    child_message: float = 38e-6

    # Launchers pay these.
    launcher_turn: float = 137e-6
    batch_start: float = 61.6e-6
    executor_report: float = 31.9e-6
    journal_record: float = 3e-6
    journal_write: float = 218e-6  # It covers the hand-over to the writing thread and back.

    # Each packet on a link costs these.
    packet: float = 64.6e-6  # It is paid at each end.
    zeromq: float = 84.4e-6  # It is paid in ZeroMQ's own threads, and covers both ends.
    byte: float = 2.9e-9  # It is paid at each end, and also for what the root and the client send each other.

    # The client pays these.
    client_argument: float = 0.889e-6  # It is paid for each task that has arguments of its own.
    client_reply: float = 10e-6
    client_result: float = 0.912e-6

    # A task pays these on its own core.
    command: float = 1.45e-3  # It covers the time until the program runs, and from its exit until the report.
    function_batch: float = 178e-6
    function: float = 2e-6  # It is paid for each function in a batch.

    # These are paid at start-up.
    spawn: float = 1e-3  # The parent pays it for each child.
    process_startup: float = 178e-3
    fork: float = 3e-3  # It is paid for each worker.
    listed_node: float = 2e-6  # It is paid for each node in a list of nodes.

    # These are not CPU time, and are not fitted.
    network: float = 100e-6  # A packet takes this long between two hosts.
    file_operation: float = 200e-6  # One takes this long on a file system that has nothing else to do.
