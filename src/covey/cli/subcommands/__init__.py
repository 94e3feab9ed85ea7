"""One module for each subcommand. `covey.cli` says what it must have."""
