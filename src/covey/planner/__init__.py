"""From an abstract workflow to tasks. `planning.py` has the order of the steps, and each has a file of its own."""
