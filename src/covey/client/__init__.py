"""The code that runs in a user's program or in a `covey` command, to start or reach a run and submit tasks to it."""
