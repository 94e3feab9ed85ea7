"""This package runs the real root, managers and launchers on a virtual clock, all within one process.

It does so for two purposes, which share only the clock:

- `prediction` tells how long a run would take. It is what `covey simulate` runs.
- `fault_testing` tests the core under seeded faults. It is what `benchmarks/faults.py` runs.
"""
