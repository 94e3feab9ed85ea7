"""Policies decide how tasks are routed through the tree, and in what order they start. See docs/guides/policies.md."""

from covey.policies.order import CriticalPath, Fifo, Largest, Learned, Longest, Order, Shortest
from covey.policies.routing import Adaptive, BinPacking, Routing, Static, Uniform
from covey.policies.views import Child, Node, Task

__all__ = [
    "Adaptive",
    "BinPacking",
    "Child",
    "CriticalPath",
    "Fifo",
    "Largest",
    "Learned",
    "Longest",
    "Node",
    "Order",
    "Routing",
    "Shortest",
    "Static",
    "Task",
    "Uniform",
]
