"""Holds one module for each subcommand of `covey`. The docstring of `covey.cli` says what such a module has."""
