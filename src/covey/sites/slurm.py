"""TRANSITIONAL"""

from covey.sites.hosts import show_counts

__all__ = ["show_counts"]
