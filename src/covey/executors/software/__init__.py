"""Gives tasks their own software: the options `setup`, `python`, `conda` and `container`.

gate.py holds a batch back in the launcher until its software is ready. Each step of preparing that runs once on the
node, in a process of its own (steps.py). The result is a `PreparedSoftware`, which wrapper.py applies to a launch spec.
"""
