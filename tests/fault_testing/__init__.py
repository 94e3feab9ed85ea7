"""This package tests the core under faults that are drawn from a seed. See docs/reference/testing.md.

Each scenario draws a tree, its tasks and a schedule of faults. It runs them in a `simulated_tree`, and checks every
turn. All that happens follows from the seed, so a change to the order of random draws changes what every seed tests.
"""
