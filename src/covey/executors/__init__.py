"""Starts, watches and stops tasks on the node that runs them.

interface.py has the protocol, and local.py picks the executor for each kind of work. Every program, be it a command or
a function's worker, starts from a `LaunchSpec` (system/launch_spec.py), wrapped as wrappers.py says.
"""
