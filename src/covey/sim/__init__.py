"""The real core on a virtual clock and network."""
