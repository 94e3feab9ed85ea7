"""TRANSITIONAL"""

from covey.sites.pilot_spec import parse_mpi

__all__ = ["parse_mpi"]
