"""This package predicts how long a run would take, for `covey simulate` and for the advice of `covey report`.

The real root, managers and launchers run on a virtual clock within one process, and each is busy for as long as its
work would take on a real CPU. See docs/guides/simulation.md for its use, and docs/performance.md for how far to
trust it.
"""
