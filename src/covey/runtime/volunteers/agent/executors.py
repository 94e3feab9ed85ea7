"""This goes as soon as cli/subcommands/join.py imports from blob_cache."""

from covey.runtime.volunteers.agent.blob_cache import open_cache as open_cache
