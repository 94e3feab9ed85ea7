"""Machines that are lent by ticket. Their launchers run in the root's process, and only their executors far away."""
